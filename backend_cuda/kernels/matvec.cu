// x @ w.T for few rows of x, where reading w is the cost. `ways` warps split K and then add their sums in order.
//
// Parameters: those of product.cuh; WARPS, ROWS and DEPTH, the slab of each warp; COLUMNS of x per block; WORDS; BLOCKS,
// how many blocks should fit on a multiprocessor.
#include "product.cuh"
#include "slab.cuh"

using Tile = Slab<Format, X, ROWS, DEPTH, WORDS, true>;
constexpr int TOKENS = COLUMNS / COLUMNS_PER_ROW;

union WarpShared {
  Tile::Shared slab;
  float sums[COLUMNS][ROWS + 1];
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
    KERNEL(PRODUCT_INPUTS, OUT* out, PRODUCT_SCALARS, int log_ways) {
  PRODUCT_SELECTORS;
  __shared__ WarpShared shared[WARPS];
  const u32 blocks_per_item = ceil_div(m, TOKENS);
  const u32 item = blocks_per_item == 1 ? row_block() : row_block() / blocks_per_item;
  if (item >= items) return;
  const int token = (row_block() - item * blocks_per_item) * TOKENS, tokens = least(m - token, TOKENS);
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, ways = 1 << log_ways;
  const int block_rows = (WARPS >> log_ways) * ROWS, row = blockIdx.x * block_rows + (warp >> log_ways) * ROWS;
  const u32 matrix = right(item);
  const auto w = Weights<Format>{codes, scales, biases, k}.from_row(u64(matrix) * n + row);
  const int rows = least(n - row, ROWS), step = ways * DEPTH, end = rows > 0 ? k : 0;

  Tile tile;
  int at = (warp & (ways - 1)) * DEPTH;
  if (at < end) tile.fetch(w, rows, at);
  const u64 x_row = u64(left(item)) * m + token;
  const X* x_lane = x + (x_row * COLUMNS_PER_ROW + g) * k + 8 * t;
  float sums[Tile::TILES][COLUMNS / 8][4] = {};
  for (; at < end; at += step) {
    Words4 b[COLUMNS / 8][DEPTH / 32] = {};
    branch(is_aligned(x, 16), [&](auto aligned) {
      UNROLL for (int i = 0; i < COLUMNS / 8 * (DEPTH / 32); ++i) {
        const int j = i / (DEPTH / 32), chunk = i % (DEPTH / 32);
        const X* from = x_lane + u32(8 * j * k + at) + 32 * chunk;
        if (8 * j + g < tokens * COLUMNS_PER_ROW && 32 * chunk < k - at - 8 * t) {
          b[j][chunk] = aligned.value ? *reinterpret_cast<const Words4*>(from) : load_unaligned<4>(from);
        }
      }
    });
    tile.commit(shared[warp].slab);
    if (at + step < end) tile.fetch(w, rows, at + step);
    Tile::multiply<COLUMNS / 8>(shared[warp].slab, [&](int j, int chunk) { return b[j][chunk]; }, sums);
  }

  __syncwarp();
  UNROLL for (int j = 0; j < COLUMNS / 8; ++j) {
    UNROLL for (int i = 0; i < 4 * Tile::TILES; ++i) {
      shared[warp].sums[8 * j + 2 * t + i % 2][Tile::row_of(i / 4, i % 4 / 2)] = sums[i / 4][j][i % 4];
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * block_rows; i += 32 * WARPS) {
    const int r = i & (block_rows - 1), column = (i << log_ways) / (WARPS * ROWS), to = blockIdx.x * block_rows + r;
    if (to >= n) continue;
    float sum = 0;
    for (int way = 0; way < ways; ++way) {
      UNROLL for (int term = 0; term < COLUMNS_PER_ROW; ++term) {
        sum += shared[r / ROWS * ways + way].sums[column * COLUMNS_PER_ROW + term][r % ROWS];
      }
    }
    out[(u64(item) * m + token + column) * n + to] = sum * output_scale(x_row + column, matrix);
  }
}
