// x @ w.T for many rows of x, where gemm.cu does not apply: on other GPUs, in float32, or for a batch of matrices.
//
// A block stages COLUMNS rows of x, which all its warps multiply with their own warp tiles.
// Parameters: those of product.cuh; K, WARPS, ROWS, DEPTH, COLUMNS and BLOCKS as in gemv.cu; PRECISE; WHOLE,
// whether n is a multiple of 8; HOPPER, whether to use wgmma.
#include "gemm/block_rows.cuh"
#include "gemm/warp_tile.cuh"

using Tile = WarpTile<Format, X, ROWS, DEPTH, K, PRECISE>;
constexpr int TOKENS = COLUMNS / COLUMNS_PER_ROW, THREADS = 32 * WARPS, PIECES = DEPTH / 8, RUN = 2 * Tile::MMA_TILES;

struct Shared {
  Words4 x[2][DEPTH / 64][COLUMNS][8];
  Tile::Shared tiles[WARPS];
  u32 x_row[TOKENS], out_row[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED, "the planner reserves too little shared memory");

// Where a column keeps each 16-byte piece, so that reads spread over the banks.
DEVICE u32 swizzle(u32 piece, u32 column) { return piece ^ (HOPPER ? column % 8 : column % 2 * 4); }
static_assert(THREADS / PIECES % 8 == 0, "each thread's columns must share a swizzle");

// Call `body` with the number of 8-column runs to multiply, in quarters of the tile: most experts fill only a part.
template <int USED> struct Runs {
  static constexpr int value = USED;
};
template <int USED, class Body> DEVICE void with_used_runs(int columns, Body body) {
  constexpr int FEWER = USED - math::max(COLUMNS / 32, 2);
  if constexpr (FEWER > 0) {
    if (columns <= 8 * FEWER) return with_used_runs<FEWER>(columns, body);
  }
  body(Runs<USED>{});
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    KERNEL(PRODUCT_INPUTS, OUT* out, PRODUCT_SCALARS, int max_groups) {
  PRODUCT_SELECTORS;
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes());
  const BlockRows<TOKENS> block(left, right, routing_table, items, m, max_groups);
  if (!block.tokens) return;
  const u32 matrix = block.matrix;
  const int tokens = block.tokens, columns = tokens * COLUMNS_PER_ROW;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int row = (blockIdx.x * WARPS + warp) * ROWS, rows = math::min(n - row, ROWS);
  const auto w = Weights<Format>{codes, scales, biases, K}.from_row(u64(matrix) * n + row);
  const bool aligned = is_aligned(x, 16) && is_aligned(codes, 4 * Tile::WORDS);
  Tile tile;
  if (aligned) tile.fetch(w, rows, 0);

  _Pragma("unroll 1") for (int i = threadIdx.x; i < tokens; i += THREADS) {
    shared.out_row[i] = block.out_row(i);
    shared.x_row[i] = block.x_row(i);
  }
  __syncthreads();

  if (!aligned) {
    _Pragma("unroll 1") for (int i = threadIdx.x % 32; i < tokens * rows; i += 32) {
      const u32 from = shared.x_row[i / rows];
      const float sum = unaligned_dot(x + u64(from) * COLUMNS_PER_ROW * K, w.from_row(i % rows));
      out[u64(shared.out_row[i / rows]) * n + row + i % rows] = sum * output_scale(from, matrix);
    }
    return;
  }

  float sums[Tile::MMA_TILES][COLUMNS / 8][4] = {};
  with_used_runs<COLUMNS / 8>(columns, [&](auto used) {
    // Columns past the last repeat it, so that no copy needs a branch.
    constexpr u32 STRIDE = THREADS / PIECES, COPIES = ceil_div(u32(8 * decltype(used)::value), STRIDE);
    const u32 piece = threadIdx.x % PIECES, first = threadIdx.x / PIECES;
    u32 x_rows[COPIES];
    UNROLL for (u32 i = 0; i < COPIES; ++i) {
      x_rows[i] = shared.x_row[math::min((first + i * STRIDE) / COLUMNS_PER_ROW, tokens - 1u)];
    }
    const auto stage = [&](u32 at) {
      const bool inside = !Tile::RAGGED || at + 8 * piece < K;
      const X* from = x + ((inside ? at + 8 * piece : 0) + first % COLUMNS_PER_ROW * K);
      Words4* to = &shared.x[at / DEPTH % 2][piece / 8][first][swizzle(piece % 8, first)];
      UNROLL for (u32 i = 0; i < COPIES; ++i) {
        cp_async(to + 8 * STRIDE * i, row_address(from, x_rows[i], sizeof(X) * COLUMNS_PER_ROW * K), inside);
      }
    };
    stage(0);
    _Pragma("unroll 1") for (u32 at = 0; at < K; at += DEPTH) {
      tile.commit(shared.tiles[warp]);
      cp_async_wait_all();
      __syncthreads();
      if (at + DEPTH < K) {
        tile.fetch(w, rows, at + DEPTH);
        stage(at + DEPTH);
      }
      const auto& staged = shared.x[at / DEPTH % 2];
      if constexpr (HOPPER) {
        Tile::multiply_wgmma<decltype(used)::value>(shared.tiles[warp], staged, sums);
      } else if (rows > 0) {
        const auto b = [&](int j, int chunk) { return staged[chunk / 2][8 * j + g][swizzle(chunk % 2 * 4, g) + t]; };
        Tile::multiply<decltype(used)::value>(shared.tiles[warp], b, sums);
      }
    }
  });

  const int first = Tile::row_of(0, 0);
  if (first >= rows) return;
  UNROLL for (int c = 0; c < COLUMNS / 4; c += COLUMNS_PER_ROW) {
    const int j = c / 2, token = (8 * j + 2 * t + c % 2) / COLUMNS_PER_ROW;
    if (token >= tokens) break;
    const float scale = output_scale(shared.x_row[token], matrix);
    constexpr int WIDTH = math::min(RUN, int(16 / sizeof(OUT)));
    Vector<OUT, WIDTH> values[RUN / WIDTH];
    UNROLL for (int i = 0; i < RUN; ++i) {
      const float* sum = &sums[i / 2][j][i % 2 * 2];
      values[i / WIDTH].at[i % WIDTH] = (COLUMNS_PER_ROW == 2 ? sum[0] + sum[1] : sum[c % 2]) * scale;
    }
    OUT* to = out + u64(shared.out_row[token]) * u32(n) + row + first;
    if constexpr (WHOLE) {
      UNROLL for (int i = 0; i < RUN / WIDTH; ++i) reinterpret_cast<Vector<OUT, WIDTH>*>(to)[i] = values[i];
    } else {
      UNROLL for (int i = 0; i < RUN; ++i) {
        if (first + i < rows) to[i] = values[i / WIDTH].at[i % WIDTH];
      }
    }
  }
}
