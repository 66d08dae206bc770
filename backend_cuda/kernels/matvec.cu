// x @ w.T for few rows of x, where reading w is the cost. WAYS warps split K and then add their sums in order.
//
// Parameters: those of product.cuh; K; WARPS; ROWS and DEPTH, the slab of each warp; WAYS; COLUMNS of x per block;
// BLOCKS, how many blocks should fit on a multiprocessor.
#include "product.cuh"
#include "slab.cuh"

using Tile = Slab<Format, X, ROWS, DEPTH, K, true>;
constexpr u32 TOKENS = COLUMNS / COLUMNS_PER_ROW, BLOCK_ROWS = WARPS / WAYS * ROWS;

union WarpShared {
  Tile::Shared slab;
  float sums[COLUMNS][ROWS + 1];
};
static_assert(sizeof(WarpShared) * WARPS <= SHARED, "the planner reserves too little shared memory");

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS) KERNEL(PRODUCT_INPUTS, OUT* out, PRODUCT_SCALARS) {
  PRODUCT_SELECTORS;
  WarpShared* shared = reinterpret_cast<WarpShared*>(shared_bytes());
  const u32 blocks_per_item = ceil_div(u32(m), TOKENS);
  const u32 item = blocks_per_item == 1 ? row_block() : row_block() / blocks_per_item;
  if (item >= items) return;
  const u32 token = (row_block() - item * blocks_per_item) * TOKENS, tokens = least(m - token, TOKENS);
  const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const u32 matrix = right(item), row = blockIdx.x * BLOCK_ROWS + warp / WAYS * ROWS;
  const auto w = Weights<Format>{codes, scales, biases, K}.from_row(u64(matrix) * u32(n));
  const auto own = w.from_row(row);
  const bool aligned = is_aligned(x, 16) && is_aligned(codes, 4 * Tile::WORDS);
  const int rows = aligned ? least(n - int(row), ROWS) : 0;

  Tile tile;
  u32 at = warp % WAYS * DEPTH;
  if (at < K) tile.fetch(own, rows, at);
  const u32 x_row = left(item) * m + token;
  x += u64(x_row) * (COLUMNS_PER_ROW * K);
  float sums[Tile::TILES][COLUMNS / 8][4] = {};
  _Pragma("unroll 1") for (; at < K && rows > 0; at += WAYS * DEPTH) {
    Words4 b[COLUMNS / 8][DEPTH / 32] = {};
    UNROLL for (u32 j = 0; j < COLUMNS / 8; ++j) {
      const X* from = x + (least(8 * j + g, tokens * COLUMNS_PER_ROW - 1) * K + at + 8 * t);
      UNROLL for (int chunk = 0; chunk < DEPTH / 32; ++chunk) {
        if (!Tile::RAGGED || at + 8 * t + 32 * chunk < K) b[j][chunk] = reinterpret_cast<const Words4*>(from)[4 * chunk];
      }
    }
    tile.commit(shared[warp].slab);
    if (at + WAYS * DEPTH < K) tile.fetch(own, rows, at + WAYS * DEPTH);
    Tile::multiply<COLUMNS / 8>(shared[warp].slab, [&](int j, int chunk) { return b[j][chunk]; }, sums);
  }

  __syncwarp();
  UNROLL for (int j = 0; j < COLUMNS / 8; ++j) {
    UNROLL for (int i = 0; i < 4 * Tile::TILES; ++i) {
      shared[warp].sums[8 * j + 2 * t + i % 2][Tile::row_of(i / 4, i % 4 / 2)] = sums[i / 4][j][i % 4];
    }
  }
  __syncthreads();
  _Pragma("unroll 1") for (u32 i = threadIdx.x; i < tokens * BLOCK_ROWS; i += 32 * WARPS) {
    const u32 r = i % BLOCK_ROWS, column = i / BLOCK_ROWS, to = blockIdx.x * BLOCK_ROWS + r;
    if (to >= n) continue;
    float sum = 0;
    UNROLL for (int part = 0; part < WAYS * COLUMNS_PER_ROW; ++part) {
      sum += shared[r / ROWS * WAYS + part % WAYS].sums[column * COLUMNS_PER_ROW + part / WAYS][r % ROWS];
    }
    if (!aligned) sum = unaligned_dot(x + column * COLUMNS_PER_ROW * K, w.from_row(to));
    out[u64(item * m + token + column) * u32(n) + to] = sum * output_scale(x_row + column, matrix);
  }
}
