// Attention over a prompt, with the online softmax. work.cuh says how it is divided.
//
// Parameters: H, a float type; DK and DV, the heads' widths, and PADDED_DV, the columns that are multiplied; KEY_HEADS,
// and the GROUP of heads for each; Q_PITCH, K_PITCH and V_PITCH, from one token to the next; ROWS and KEYS, the size of
// a tile of scores; WINDOWED; SINKS; MASKED, the MASK's type, and whether it is a KEY_MASK, which all of a sequence's
// rows share; the macro HOPPER and its STAGES; the macro PARTS, if the tensor cores cannot take H; those of lengths.cuh.
//
// q and out are [sequence, token, head, width]. So are k and v if BY_TOKEN, and otherwise they are [sequence, key head,
// capacity, width]. The mask is [sequence, head, query, key], less the axes whose bit in `mask_axes` is not set. If
// `max_splits` exceeds 1, out takes partial results for merge_splits.cu. The unnamed inputs only order this launch after
// others.
#include "attention/softmax.cuh"
#if PARTS
#include "attention/with_parts.cuh"
#elif HOPPER
#include "attention/with_wgmma.cuh"
#else
#include "attention/with_mma.cuh"
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const H* q, const H* k, const H* v, const MASK* mask, const H* sinks, const int* integers, const void*,
           const void*, void* out, int query_slot, int key_slot, int max_queries, int capacity, int max_sequences,
           int window, int max_splits, int max_rows, int q_column, int k_column, int v_column, int mask_axes, float scale) {
  const Lengths lengths(integers, query_slot, key_slot, max_queries, capacity, max_sequences, window, max_splits);
  follow_earlier_kernels();
  attend({lengths, q + q_column, k + k_column, v + v_column, sinks, mask, out, max_splits > 1, max_rows, capacity,
          mask_axes, scale});
}
