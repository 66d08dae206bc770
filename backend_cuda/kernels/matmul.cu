// x @ w.T for many rows of x. A block stages COLUMNS rows of x, which all its warps multiply with their own slabs.
//
// With `routed`, items have one row each and route.cu has grouped them, so that a block's rows share one matrix.
// Parameters: those of product.cuh; K, WARPS, ROWS, DEPTH, COLUMNS and BLOCKS as in matvec.cu; PRECISE; WHOLE_RUNS,
// whether n is a multiple of 8.
#include "product.cuh"
#include "slab.cuh"

using Tile = Slab<Format, X, ROWS, DEPTH, K, PRECISE>;
constexpr int TOKENS = COLUMNS / COLUMNS_PER_ROW, THREADS = 32 * WARPS, PIECES = DEPTH / 8, RUN = 2 * Tile::TILES;

struct Shared {
  Words4 x[2][COLUMNS][PIECES];  // Odd columns swap their 64-byte halves, to spread reads over the banks.
  Tile::Shared slabs[WARPS];
  u32 x_row[TOKENS], out_row[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED, "the planner reserves too little shared memory");

// Multiply only the quarters of the tile that hold rows: most experts fill a part of it.
template <int QUARTERS, class B, class Sums>
DEVICE void multiply_used(int columns, const Tile::Shared& slab, B b, Sums& sums) {
  if constexpr (QUARTERS > 1) {
    if (columns <= (QUARTERS - 1) * COLUMNS / 4) return multiply_used<QUARTERS - 1>(columns, slab, b, sums);
  }
  Tile::multiply<QUARTERS * COLUMNS / 32>(slab, b, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    KERNEL(PRODUCT_INPUTS, const u32* order, const Words4* groups, OUT* out, PRODUCT_SCALARS, int routed) {
  PRODUCT_SELECTORS;
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes());
  u32 matrix, start, item = 0;
  int tokens;
  if (routed) {
    if (row_block() >= routed) return;
    const Words4 group = groups[row_block()];
    matrix = group.at[0], start = group.at[1], tokens = group.at[2];
    if (!tokens) return;
  } else {
    item = row_block() / ceil_div(m, TOKENS);
    if (item >= items) return;
    matrix = right(item), start = row_block() % ceil_div(m, TOKENS) * TOKENS, tokens = least(m - int(start), TOKENS);
  }
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, columns = tokens * COLUMNS_PER_ROW;
  const int row = (blockIdx.x * WARPS + warp) * ROWS, rows = least(n - row, ROWS);
  const auto w = Weights<Format>{codes, scales, biases, K}.from_row(u64(matrix) * n + row);
  const bool aligned = is_aligned(x, 16) && is_aligned(codes, 4 * Tile::WORDS);
  Tile tile;
  if (aligned) tile.fetch(w, rows, 0);

  _Pragma("unroll 1") for (int i = threadIdx.x; i < tokens; i += THREADS) {
    const u32 to = routed ? order[start + i] : item * m + start + i;
    shared.out_row[i] = to;
    shared.x_row[i] = routed ? left(to) : left(item) * m + start + i;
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

  const auto stage = [&](u32 at) {
    const u32 piece = threadIdx.x % PIECES, first = threadIdx.x / PIECES;
    const bool inside = !Tile::RAGGED || at + 8 * piece < K;
    const X* from = x + (inside ? at + 8 * piece : 0) + first % COLUMNS_PER_ROW * K;
    Words4* to = &shared.x[at / DEPTH % 2][first][piece ^ first % 2 * 4];
    UNROLL for (int c = 0; c < COLUMNS; c += THREADS / PIECES) {
      const u32 x_row = shared.x_row[first / COLUMNS_PER_ROW + c / COLUMNS_PER_ROW];
      if (int(first) < columns - c) copy_async(to + c * PIECES, from + u64(x_row) * (COLUMNS_PER_ROW * K), inside);
    }
  };

  float sums[Tile::TILES][COLUMNS / 8][4] = {};
  stage(0);
  _Pragma("unroll 1") for (u32 at = 0; at < K; at += DEPTH) {
    tile.commit(shared.slabs[warp]);
    wait_for_copies();
    __syncthreads();
    if (at + DEPTH < K) {
      tile.fetch(w, rows, at + DEPTH);
      stage(at + DEPTH);
    }
    const auto& staged = shared.x[at / DEPTH % 2];
    const auto b = [&](int j, int chunk) { return staged[8 * j + g][(4 * chunk ^ g % 2 * 4) + t]; };
    if (rows > 0) multiply_used<4>(columns, shared.slabs[warp], b, sums);
  }

  const int first = Tile::row_of(0, 0);
  if (first >= rows) return;
  UNROLL for (int c = 0; c < COLUMNS / 4; c += COLUMNS_PER_ROW) {
    const int j = c / 2, token = (8 * j + 2 * t + c % 2) / COLUMNS_PER_ROW;
    if (token >= tokens) break;
    const float scale = output_scale(shared.x_row[token], matrix);
    constexpr int WIDTH = least(RUN, int(16 / sizeof(OUT)));
    Vector<OUT, WIDTH> values[RUN / WIDTH];
    UNROLL for (int i = 0; i < RUN; ++i) {
      const float* sum = &sums[i / 2][j][i % 2 * 2];
      values[i / WIDTH].at[i % WIDTH] = (COLUMNS_PER_ROW == 2 ? sum[0] + sum[1] : sum[c % 2]) * scale;
    }
    OUT* to = out + u64(shared.out_row[token]) * u32(n) + row + first;
    if constexpr (WHOLE_RUNS) {
      UNROLL for (int i = 0; i < RUN / WIDTH; ++i) reinterpret_cast<Vector<OUT, WIDTH>*>(to)[i] = values[i];
    } else {
      UNROLL for (int i = 0; i < RUN; ++i) {
        if (first + i < rows) to[i] = values[i / WIDTH].at[i % WIDTH];
      }
    }
  }
}
