// gemm.cu's producer warpgroup: it picks the block's tiles, and copies their operands into shared memory.
#include "gemm/gemm_shared.cuh"
#include "gemm/row_groups.cuh"

struct Matrix {
  const u8 *codes, *scales, *biases;
};

// Everything that the producer reads.
struct Operands {
  const H* x;
  Matrix matrices[MATRICES];
  u32 widths[4];
  RoutingTable<const u32> routing;
  const u32* x_indices;
  const float* x_scales;
  u32 rows, max_rows, x_repeats, x_count, splits;
};

constexpr u32 SCALE_COPY_BYTES = SCALE_ROW_BYTES % 16 == 0 ? 16 : SCALE_ROW_BYTES % 8 == 0 ? 8 : 4;

DEVICE bool is_aligned(const Operands& operands) {
  bool aligned = is_aligned(operands.x, 16);
  UNROLL for (const Matrix& matrix : operands.matrices) {
    aligned &= is_aligned(matrix.codes, 16);
    aligned &= is_aligned(matrix.scales, SCALE_COPY_BYTES) && is_aligned(matrix.biases, SCALE_COPY_BYTES);
  }
  return aligned;
}

__device__ constexpr u32 next_power_of_two(u32 value) { return value <= 1 ? 1 : 2 * next_power_of_two((value + 1) / 2); }

// A producer thread's share of a copy of PIECES from each of a tile's rows of weights: one piece of several rows.
template <u32 PIECES> struct RowShare {
  static constexpr u32 LANES = math::max(next_power_of_two(PIECES), PRODUCERS / QUADS);

  static DEVICE u32 piece() { return threadIdx.x % LANES; }
  static DEVICE bool has_piece() { return piece() < PIECES; }

  // The consumers that read the thread's first row, and that row's place in the tile.
  static DEVICE u32 quad() { return threadIdx.x / LANES; }
  static DEVICE u32 column() { return weight_row_of(quad() * THREAD_COLUMNS); }

  // Call `body` with each row's matrix, and its distance from the first in that matrix and in shared memory.
  template <class Body> static DEVICE void for_each_row(Body body) {
    UNROLL for (u32 quads = 0; quads < QUADS; quads += PRODUCERS / LANES) {
      UNROLL for (u32 r = 0; r < THREAD_ROWS; ++r) {
        body(r / THREAD_COLUMNS, weight_row_of(quads * THREAD_COLUMNS + r % THREAD_COLUMNS), r * QUADS + quads);
      }
    }
  }
};

// ALIGNED is false only for a view that starts between two vector boundaries. That is rare, and is copied bytewise.
template <bool ALIGNED> struct Producer {
  static constexpr u32 X_STRIDE = PRODUCERS / 8, X_COPIES = TOKENS / X_STRIDE;

  Shared& shared;
  const Operands& operands;
  Cursors at;
  OutputTile tile;
  Matrix sources[OPERANDS];  // From the tile's first row.
  u32 x_rows[X_COPIES];
  const float* x_scales;  // Of the token that has the thread's number.

  DEVICE Producer(Shared& shared, const Operands& operands) : shared(shared), operands(operands) {}

  DEVICE void run() {
    _Pragma("unroll 1") for (u32 work = blockIdx.x; assign(work); work += gridDim.x) {
      _Pragma("unroll 1") for (u32 stage = tile.first_stage; stage < tile.end_stage; ++stage) fill(stage);
    }
    cp_async_commit();
    cp_async_wait<0>();
  }

  // Tell the consumers of the tile numbered `work`, and return whether there is one.
  DEVICE bool assign(u32 work) {
    u32 column_tiles = 0;
    UNROLL for (u32 i = 0; i < MATRICES / OPERANDS; ++i) column_tiles += ceil_div(operands.widths[i], TILE_COLUMNS);
    const u32 split = work % operands.splits;
    tile.first_stage = K_STAGES * split / operands.splits;
    tile.end_stage = K_STAGES * (split + 1) / operands.splits;

    u32 column_tile;
    const u32 index = work / operands.splits;
    const u32 start = ROUTED ? find_routed(index, column_tiles, column_tile) : find_dense(index, column_tiles, column_tile);
    find_weights(column_tile);

    const auto row_of = [&](u32 token) { return ROUTED ? operands.routing.rows(start)[token] : start + token; };
    UNROLL for (u32 i = 0; i < X_COPIES; ++i) x_rows[i] = row_of(threadIdx.x / 8 + i * X_STRIDE);
    at.assignment.wait_until_empty(shared.assignment_ring);
    Assignment& assignment = shared.assignments[at.assignment.slot];
    UNROLL for (u32 i = 0; i < X_COPIES; ++i) {
      if (threadIdx.x % 8 == 0) assignment.out_rows[threadIdx.x / 8 + i * X_STRIDE] = split * operands.max_rows + x_rows[i];
      if (operands.x_repeats > 1) x_rows[i] /= operands.x_repeats;
      if (INDEXED && threadIdx.x / 8 + i * X_STRIDE < tile.tokens) {
        x_rows[i] = math::min(operands.x_indices[x_rows[i]], operands.x_count - 1);
      }
    }
    if constexpr (X_PARTS > 1) copy_row_scales(assignment, start);
    if (threadIdx.x == 0) assignment.tile = tile;
    shared.assignment_ring.full[at.assignment.slot].arrive();
    at.assignment.advance();
    return tile.tokens > 0;
  }

  DEVICE void copy_row_scales(Assignment& assignment, u32 start) {
    const u32 token = threadIdx.x % TOKENS, r = threadIdx.x / QUADS, quad = threadIdx.x % QUADS;
    x_scales = operands.x_scales + start + token;
    copy<4>(&assignment.x_scales[token], x_scales, threadIdx.x < tile.tokens);
    if constexpr (SCALED_WEIGHTS) {
      const u8* scales = r < THREAD_COLUMNS ? sources[0].scales : sources[OPERANDS - 1].scales;
      const u32 column = quad * THREAD_COLUMNS + r % THREAD_COLUMNS;
      copy<4>(&assignment.weight_scales[r][quad], scales + 4 * column, tile.tokens && column < tile.columns);
    }
  }

  // Blocks that run together take the columns of one group, and so share its rows of x.
  DEVICE u32 find_routed(u32 index, u32 column_tiles, u32& column_tile) {
    const u32 number = math::min(index / column_tiles, operands.routing.max_groups - 1);  // The last is always empty.
    const RowGroup group = operands.routing.group(number);
    column_tile = index % column_tiles;
    tile.expert = group.matrix;
    tile.tokens = group.size;
    return number;
  }

  // Blocks go through all columns for a band of groups, whose rows of x stay in L2 meanwhile.
  DEVICE u32 find_dense(u32 index, u32 column_tiles, u32& column_tile) {
    const u32 groups = ceil_div(operands.rows, u32(TOKENS));
    tile.expert = tile.tokens = column_tile = 0;
    if (index >= groups * column_tiles) return 0;
    const u32 first_group = index / (BAND * column_tiles) * BAND;
    const u32 band = math::min(groups - first_group, u32(BAND));
    const u32 within = index - first_group * column_tiles;
    const u32 size = even_group_size(operands.rows, TOKENS, TOKEN_STEP);
    const u32 start = (first_group + within % band) * size;
    column_tile = within / band;
    tile.tokens = math::min(operands.rows - start, size);
    return start;
  }

  DEVICE void find_weights(u32 column_tile) {
    u32 column = column_tile * TILE_COLUMNS, width = operands.widths[0], columns_before = 0;
    UNROLL for (u32 i = 0; i < OPERANDS; ++i) sources[i] = operands.matrices[i];
    UNROLL for (u32 i = 1; i < MATRICES / OPERANDS; ++i) {
      if (column < width) break;
      column -= ceil_div(width, TILE_COLUMNS) * TILE_COLUMNS;
      columns_before += width;
      width = operands.widths[i];
      sources[0] = operands.matrices[i];
    }
    tile.columns = math::min(width - column, TILE_COLUMNS);
    tile.out_column = columns_before + column;
    tile.weight_row = tile.expert * width + column;
    UNROLL for (Matrix& source : sources) {
      source.codes += u64(tile.weight_row) * (16 * ROW_PIECES);
      source.scales += u64(tile.weight_row) * (DENSE ? sizeof(float) : SCALE_ROW_BYTES);
      source.biases += u64(tile.weight_row) * SCALE_ROW_BYTES;
    }
  }

  // What lies past the tile's tokens or columns is not copied. It reaches only sums that nobody stores.
  DEVICE void fill(u32 stage) {
    if (!DENSE && (stage == tile.first_stage || stage % WINDOW_STAGES == 0)) {
      at.window.wait_until_empty(shared.window_ring);
      copy_scales(shared.windows[at.window.slot], stage / WINDOW_STAGES);
      at.window.advance();
    }
    at.stage.wait_until_empty(shared.stage_ring);
    copy_codes(shared.stages[at.stage.slot], stage);
    copy_x(shared.stages[at.stage.slot], stage);
    copy_x_sums(shared.stages[at.stage.slot], stage);
    if constexpr (ALIGNED) {
      shared.stage_ring.full[at.stage.slot].arrive_after_copies();
    } else {
      shared.stage_ring.full[at.stage.slot].arrive();
    }
    at.stage.advance();
  }

  // Start a copy of BYTES, of which only the first `existing` may be read.
  template <int BYTES> static DEVICE void copy(void* to, const void* from, bool wanted, u32 existing = BYTES) {
    if constexpr (ALIGNED) {
      cp_async_prefetching<BYTES>(to, from, wanted);
    } else if (wanted) {
      _Pragma("unroll 1") for (u32 i = 0; i < math::min(existing, u32(BYTES)); ++i) {
        static_cast<u8*>(to)[i] = static_cast<const u8*>(from)[i];
      }
    }
  }

  // Unquantized rows may end within a stage, which is multiplied whole. So what is not wanted must be zero.
  static DEVICE void copy_piece(Words4* to, const void* from, bool wanted) {
    if constexpr (DENSE && K % DEPTH != 0) {
      cp_async(to, from, wanted);
    } else {
      copy<16>(to, from, wanted);
    }
  }

  // Each address below is one base for the thread plus a constant, which costs no instruction.
  DEVICE void copy_codes(Stage& stage, u32 k_stage) const {
    using Share = RowShare<STAGE_PIECES>;
    constexpr u32 ROW_BYTES = 16 * ROW_PIECES;
    const u32 piece = k_stage * STAGE_PIECES + Share::piece();
    const bool inside = Share::has_piece() && (K % DEPTH == 0 || piece < ROW_PIECES);
    const u32 offset = Share::column() * ROW_BYTES + 16 * piece;
    const int columns_left = inside ? tile.columns - Share::column() : 0;
    auto* to = &stage.codes[0][Share::quad()][swizzled_piece(Share::piece(), Share::quad())];
    Share::for_each_row([&](u32 operand, u32 more_columns, u32 more_rows) {
      const u8* from = sources[operand].codes + offset;
      copy_piece(to + more_rows * STAGE_PIECES, from + more_columns * ROW_BYTES, int(more_columns) < columns_left);
    });
  }

  DEVICE void copy_scales(Window& window, u32 k_window) const {
    using Share = RowShare<WINDOW_PITCH / SCALE_COPY_BYTES>;
    const u32 in_window = Share::piece() * SCALE_COPY_BYTES;
    const int columns_left = Share::has_piece() ? tile.columns - Share::column() : 0;
    Share::for_each_row([&](u32 operand, u32 more_columns, u32 more_rows) {
      const int before = window_offset(tile.weight_row + Share::column() + more_columns % 4);
      const int in_row = k_window * WINDOW_BYTES + in_window - before;
      const int offset = Share::column() * SCALE_ROW_BYTES + in_row;
      const bool wanted = int(more_columns) < columns_left && in_row < int(SCALE_ROW_BYTES);
      UNROLL for (u32 plane = 0; plane < SCALE_PLANES; ++plane) {
        u8* to = &window.bytes[plane][0][Share::quad()][in_window];
        const u8* from = (plane ? sources[operand].biases : sources[operand].scales) + offset;
        copy<SCALE_COPY_BYTES>(to + more_rows * WINDOW_PITCH, from + more_columns * SCALE_ROW_BYTES, wanted,
                               SCALE_ROW_BYTES - in_row);
      }
    });
  }

  DEVICE void copy_x_sums(StageWith<false>&, u32) const {}
  DEVICE void copy_x_sums(StageWith<true>& stage, u32 k_stage) const {
    copy<4>(&stage.x_sums[threadIdx.x % TOKENS], x_scales + u64(1 + k_stage) * operands.max_rows, threadIdx.x < tile.tokens);
  }

  DEVICE void copy_x(Stage& stage, u32 k_stage) const {
    const u32 token = threadIdx.x / 8, piece = threadIdx.x % 8;
    const int tokens_left = tile.tokens - token;
    const H* first_row = operands.x + (k_stage * DEPTH + 8 * piece);
    Words4* to = &stage.x[0][token][piece ^ token % 8];
    UNROLL for (int i = 0; i < X_COPIES; ++i) {
      const H* from = static_cast<const H*>(row_address(first_row, x_rows[i], X_PARTS * K * sizeof(H)));
      UNROLL for (u32 panel = 0; panel < DEPTH / 64 * X_PARTS; ++panel) {
        const u32 column = panel / X_PARTS * 64, part = panel % X_PARTS;
        const bool inside = K % DEPTH == 0 || k_stage * DEPTH + column + (K % 64 ? 8 * piece : 0) < K;
        const bool wanted = inside && i * int(X_STRIDE) < tokens_left;
        copy_piece(to + 8 * (panel * TOKENS + i * X_STRIDE), from + part * K + column, wanted);
      }
    }
  }
};
