// How many queries and keys a launch has, and into how many parts it splits the keys.
//
// Parameters: SPLIT_ABOVE, the most keys that are never split; MIN_SPLIT, the fewest keys in a part.
#include "types.cuh"

// Where the keys are split, each part's row has DV outputs in float32, and then log2 of the sum of its weights.
constexpr int PARTIAL_PITCH = DV + 4;

struct Lengths {
  int queries, keys, window, kv_splits;

  // With no `position_slot`, the buffers are full.
  DEVICE Lengths(const int* integers, int position_slot, int max_queries, int capacity, int window, int max_splits)
      : window(window) {
    queries = position_slot < 0 ? max_queries : integers[0];
    keys = position_slot < 0 ? capacity : integers[position_slot] + queries;
    const int seen_by_first = math::min(keys - queries + 1, window);
    kv_splits = seen_by_first > SPLIT_ABOVE ? math::min(seen_by_first / MIN_SPLIT, max_splits) : 1;
  }
};
