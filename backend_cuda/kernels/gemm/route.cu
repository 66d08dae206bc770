// Group items by the matrix that they use, for matmul.cu. `sorted_indices` is only a hint, so nothing relies on it.
//
// Block e finds the items of matrix e and lists them in `order`. It describes each `tokens` of them by one entry of
// `groups`: (e, start, count). Its entries begin at start / tokens + e, which needs no word with other blocks, and
// leaves at most one empty. The order within a matrix may vary, but no row's result depends on its place in a tile.
#include "reduce.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const u32* __restrict__ indices, u32* order, Words4* groups, int items, int tokens) {
  __shared__ u32 scratch[THREADS / 32], filled;
  const u32 matrix = blockIdx.x, last = gridDim.x - 1;
  u32 before = 0, own = 0;
  _Pragma("unroll 8") for (int i = threadIdx.x; i < items; i += THREADS) {
    before += math::min(indices[i], last) < matrix;
    own += math::min(indices[i], last) == matrix;
  }
  if (threadIdx.x == 0) filled = 0;
  const u32 start = block_reduce<THREADS>(before, Sum{}, scratch), count = block_reduce<THREADS>(own, Sum{}, scratch);
  if (own) {
    u32 next = start + atomicAdd(&filled, own);
    _Pragma("unroll 8") for (int i = threadIdx.x; i < items; i += THREADS) {
      if (math::min(indices[i], last) == matrix) order[next++] = i;
    }
  }
  const u32 first = start / tokens + matrix, entries = (start + count) / tokens + matrix + 1 - first;
  for (u32 i = threadIdx.x; i < entries; i += THREADS) {
    const u32 done = math::min(i * tokens, count);
    groups[first + i] = {matrix, start + done, math::min(count - done, u32(tokens)), 0};
  }
}
