// The hi/lo split of each row of x into PARTS rows of f16. One block of THREADS per row.
//
// Parameters: X, PARTS, THREADS; PER_TOKEN, which if not 0 gives the rows for each of integers[0] tokens; SUMMED, which
// has the `rows` scales followed by as many sums for each 64 columns, in units of those scales.
#include "gemm/split.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const X* __restrict__ x, const int* integers, f16* __restrict__ parts, float* row_scales, int rows, int k) {
  __shared__ float scratch[THREADS / 32];
  const u64 row = blockIdx.z * gridDim.y + blockIdx.y;
  const u64 sums_pitch = rows;
  if constexpr (PER_TOKEN > 0) {
    rows = PER_TOKEN * integers[0];
    follow_earlier_kernels();
  }
  if (row >= rows) return;
  x += row * k;
  float largest = 0;
  _Pragma("unroll 8") for (int i = threadIdx.x; i < k; i += THREADS) largest = fmaxf(largest, finite_magnitude(x[i]));
  const Splitter splitter(block_reduce<THREADS>(largest, Max{}, scratch));
  _Pragma("unroll 8") for (int i = threadIdx.x; i < k; i += THREADS) {
    splitter.store<PARTS>(x[i], parts + row * PARTS * k + i, k);
  }
  if (threadIdx.x == 0) row_scales[row] = splitter.scale();
  if constexpr (SUMMED) {
    const float factor = inverse_of_power(splitter.scale());
    _Pragma("unroll 4") for (int group = threadIdx.x / 32; group < k / 64; group += THREADS / 32) {
      const X* own = x + 64 * group + threadIdx.x % 32;
      const float sum = warp_reduce(own[0] * factor + own[32] * factor, Sum{});
      if (threadIdx.x % 32 == 0) row_scales[(1 + group) * sums_pitch + row] = sum;
    }
  }
}
