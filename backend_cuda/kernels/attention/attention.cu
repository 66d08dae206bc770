// Attention over a prompt, with the online softmax. work.cuh says how it is divided.
//
// Parameters: H, a half-precision type; DK and DV, the heads' widths; KEY_HEADS, and the GROUP of heads for each; ROWS
// and KEYS, the size of a tile of scores; CAUSAL; WINDOWED; SINKS; MASKED, and the MASK's type; the macro HOPPER and its
// STAGES; those of lengths.cuh.
// q and out are [batch, max_queries, head, width], and k and v [batch, key head, capacity, width]. If `max_splits`
// exceeds 1, out takes partial results for merge_splits.cu. The unnamed inputs only order this launch after others.
#include "attention/softmax.cuh"
#if HOPPER
#include "attention/with_wgmma.cuh"
#else
#include "attention/with_mma.cuh"
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const H* q, const H* k, const H* v, const MASK* mask, const H* sinks, const int* integers, const void*,
           const void*, void* out, int position_slot, int max_queries, int capacity, int window, int max_splits, int batch,
           int mask_batch, int mask_head, int mask_query, float scale) {
  const Lengths lengths(integers, position_slot, max_queries, capacity, window, max_splits);
  follow_earlier_kernels();
  attend({lengths, q, k, v, sinks, mask, out, max_splits > 1, batch, max_queries, capacity, mask_batch, mask_head,
          mask_query, scale});
}
