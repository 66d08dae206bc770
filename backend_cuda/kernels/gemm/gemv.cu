// x @ w.T for few rows of x. A block takes `block_rows` rows of w and COLUMNS of x.
//
// Parameters: those of product.cuh and gemv.cuh, with PAIRED_AS for PAIRING; BLOCKS, how many blocks should fit on a
// multiprocessor.
#include "gemm/gemv.cuh"
#include "gemm/product.cuh"

using BlockGemv = Gemv<Format, X, K, COLUMNS, ROWS, DEPTH, STAGES, PAIRED_AS, WHOLE>;
constexpr u32 TOKENS = COLUMNS / COLUMNS_PER_ROW;

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
    KERNEL(PRODUCT_INPUTS, OUT* out, PRODUCT_SCALARS, int block_rows, int log2_split_k) {
  PRODUCT_SELECTORS;
  auto& rings = *reinterpret_cast<BlockGemv::Rings*>(shared_bytes());
  auto* sums = reinterpret_cast<BlockGemv::Results*>(&rings + 1);
  const u32 blocks_per_item = ceil_div(u32(m), TOKENS);
  const u32 item = blocks_per_item == 1 ? row_block() : row_block() / blocks_per_item;
  if (item >= items) return;
  const u32 first_token = (row_block() - item * blocks_per_item) * TOKENS;
  const u32 tokens = math::min(m - first_token, TOKENS);
  const u32 matrix = right(item);
  const u32 first_row = blockIdx.x * block_rows;
  const u32 rows = math::min(n - first_row, u32(block_rows));
  const auto w = Weights<Format>{codes, scales, biases, K}.from_row(u64(matrix) * u32(n) + first_row);
  const bool aligned = is_aligned(x, 16) && BlockGemv::Copy::can_read(w);
  const BlockGemv gemv{w, aligned ? int(rows) : 0, u32(log2_split_k)};
  gemv.start(rings);

  const u32 x_row = left(item) * m + first_token;
  x += u64(x_row) * (COLUMNS_PER_ROW * K);
  gemv.multiply<K, false, true>(rings, x, tokens * COLUMNS_PER_ROW, sums);
  __syncthreads();

  const u32 split_k = 1 << log2_split_k;
  const u32 used_splits = math::min(split_k, u32(ceil_div(K, DEPTH)));
  _Pragma("unroll 1") for (u32 i = threadIdx.x; i < tokens * rows; i += 32 * WARPS) {
    const u32 token = TOKENS > 1 ? i / rows : 0;
    const u32 row = i - token * rows;
    const float sum = aligned ? sums->total<COLUMNS_PER_ROW>(sums, split_k, used_splits, token, row)
                              : unaligned_dot(x + token * COLUMNS_PER_ROW * K, w.from_row(row));
    out[u64(item * m + first_token + token) * u32(n) + first_row + row] = sum * output_scale(x_row + token, matrix);
  }
}
