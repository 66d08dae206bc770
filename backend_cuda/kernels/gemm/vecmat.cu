// x @ w for weights that are quantized along the output, such as a KV cache's values. Plain float32 arithmetic.
//
// A block makes TOKENS x 64 outputs: 8 threads across the columns, and the rest down K.
// Parameters: those of product.cuh; COLUMNS, the rows of x per block; WARPS; PRECISE, or else weights are rounded to X.
#include "gemm/block_rows.cuh"

constexpr int TOKENS = COLUMNS, THREADS = 32 * WARPS;

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(PRODUCT_INPUTS, OUT* out, PRODUCT_SCALARS, int max_groups, int k) {
  PRODUCT_SELECTORS;
  __shared__ float partial[THREADS / 32][TOKENS][64];
  const BlockRows<TOKENS> block(left, right, routing_table, items, m, max_groups);
  if (!block.tokens) return;
  const int unit = math::min(int(8 * blockIdx.x + threadIdx.x % 8), n / 8 - 1);
  const auto w = Weights<Format>{codes, scales, biases, n}.from_row(u64(block.matrix) * k);
  const X* x_rows[TOKENS];
  UNROLL for (int j = 0; j < TOKENS; ++j) x_rows[j] = x + u64(block.x_row(j)) * k;

  float sums[TOKENS][8] = {};
  _Pragma("unroll 4") for (int row = threadIdx.x / 8; row < k; row += THREADS / 8) {
    auto values = w.from_row(row).dequantize(unit);
    if constexpr (!PRECISE) {
      UNROLL for (int i = 0; i < 8; ++i) values.at[i] = X(values.at[i]);
    }
    UNROLL for (int j = 0; j < TOKENS; ++j) {
      const float activation = x_rows[j][row];
      UNROLL for (int i = 0; i < 8; ++i) sums[j][i] = fmaf(activation, values.at[i], sums[j][i]);
    }
  }
  UNROLL for (int i = 0; i < 8 * TOKENS; ++i) {
    float sum = sums[i / 8][i % 8];
    sum += __shfl_xor_sync(ALL_LANES, sum, 8);
    sum += __shfl_xor_sync(ALL_LANES, sum, 16);
    if (threadIdx.x % 32 < 8) partial[threadIdx.x / 32][i / 8][threadIdx.x % 8 * 8 + i % 8] = sum;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 64 * block.tokens; i += THREADS) {
    const int column = 64 * blockIdx.x + i % 64;
    float sum = 0;
    UNROLL for (int warp = 0; warp < THREADS / 32; ++warp) sum += partial[warp][i / 64][i % 64];
    if (column < n) out[u64(block.out_row(i / 64)) * n + column] = sum * output_scale(0, block.matrix);
  }
}
