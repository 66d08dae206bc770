// The sum of each sequence's rows, as in an encoder's pooling. A block takes 32 columns of one sequence.
//
// Parameters: the type T, WARPS, and LENGTH_SLOT, the integer that counts one sequence's rows. integers[0] counts all.
#include "types.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    KERNEL(const u32* __restrict__ integers, const T* __restrict__ x, T* __restrict__ out, int width) {
  __shared__ T parts[WARPS][32];
  const u32 rows = integers[0], tokens = integers[LENGTH_SLOT], sequence = blockIdx.y;
  follow_earlier_kernels();
  if (sequence * tokens >= rows) return;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, column = 32 * blockIdx.x + lane;
  x += u64(sequence) * tokens * width + math::min(column, u32(width - 1));
  T sum = 0;
  _Pragma("unroll 4") for (u32 token = warp; token < tokens; token += WARPS) sum += x[u64(token) * width];
  parts[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || column >= width) return;
  UNROLL for (u32 other = 1; other < WARPS; ++other) sum += parts[other][lane];
  out[u64(sequence) * width + column] = sum;
}
