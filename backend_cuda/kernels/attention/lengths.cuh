// How many sequences, queries and keys a launch has, and into how many parts it splits the keys.
//
// Parameters: CAUSAL; BY_TOKEN; SPLIT_ABOVE, the most keys that are never split; MIN_SPLIT, the fewest keys in a part.
#include "types.cuh"

// Where the keys are split, each part's row has DV outputs in float32, and then log2 of the sum of its weights.
constexpr int PARTIAL_PITCH = DV + 4;

struct Lengths {
  int sequences, queries, keys, window, kv_splits;

  // With no slot, a count is its maximum. integers[0] counts the queries of all sequences. Unless the keys are stored
  // BY_TOKEN, their slot counts those that were in the buffer before the queries' own.
  DEVICE Lengths(const int* integers, int query_slot, int key_slot, int max_queries, int capacity, int max_sequences,
                 int window, int max_splits)
      : window(window) {
    queries = query_slot < 0 ? max_queries : integers[query_slot];
    sequences = query_slot < 0 ? max_sequences : query_slot == 0 ? 1 : u32(integers[0]) / queries;
    keys = key_slot < 0 ? capacity : integers[key_slot] + (BY_TOKEN ? 0 : queries);
    const int seen_by_first = CAUSAL ? math::min(keys - queries + 1, window) : keys;
    kv_splits = seen_by_first > SPLIT_ABOVE ? math::min(seen_by_first / MIN_SPLIT, max_splits) : 1;
  }
};
