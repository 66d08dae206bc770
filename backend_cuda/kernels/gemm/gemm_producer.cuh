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
  const u32* order;
  const RowGroup* groups;
  u32 rows, max_rows, max_groups, x_repeats, splits;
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

// ALIGNED is false only for a view that starts between two vector boundaries. That is rare, and is copied bytewise.
template <bool ALIGNED> struct Producer {
  static constexpr u32 X_STRIDE = PRODUCERS / 8, X_COPIES = TOKENS / X_STRIDE;

  Shared& shared;
  const Operands& operands;
  Cursors at;
  OutputTile tile;
  Matrix sources[OPERANDS];  // From the tile's first row.
  u32 x_rows[X_COPIES];

  DEVICE Producer(Shared& shared, const Operands& operands) : shared(shared), operands(operands) {}

  DEVICE void run() {
    _Pragma("unroll 1") for (u32 work = blockIdx.x; assign(work); work += gridDim.x) {
      _Pragma("unroll 1") for (u32 stage = tile.first_stage; stage < tile.end_stage; ++stage) fill(stage);
    }
    cp_async_wait_all();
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

    // A group's part of `order` is TOKENS long, so these loads need not wait for its number of rows.
    const auto row_of = [&](u32 token) { return ROUTED ? operands.order[start + token] : start + token; };
    UNROLL for (u32 i = 0; i < X_COPIES; ++i) x_rows[i] = row_of(threadIdx.x / 8 + i * X_STRIDE);
    at.assignment.wait_until_empty(shared.assignment_ring);
    Assignment& assignment = shared.assignments[at.assignment.slot];
    UNROLL for (u32 i = 0; i < X_COPIES; ++i) {
      if (threadIdx.x % 8 == 0) assignment.out_rows[threadIdx.x / 8 + i * X_STRIDE] = split * operands.max_rows + x_rows[i];
      if (operands.x_repeats > 1) x_rows[i] /= operands.x_repeats;
    }
    if (threadIdx.x == 0) assignment.tile = tile;
    shared.assignment_ring.full[at.assignment.slot].arrive();
    at.assignment.advance();
    return tile.tokens > 0;
  }

  // Blocks that run together take the columns of one group, and so share its rows of x.
  DEVICE u32 find_routed(u32 index, u32 column_tiles, u32& column_tile) {
    const u32 number = math::min(index / column_tiles, operands.max_groups - 1);  // The last is always empty.
    const RowGroup group = operands.groups[number];
    column_tile = index % column_tiles;
    tile.expert = group.matrix;
    tile.tokens = group.rows;
    return number * TOKENS;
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
      source.scales += u64(tile.weight_row) * SCALE_ROW_BYTES;
      source.biases += u64(tile.weight_row) * SCALE_ROW_BYTES;
    }
  }

  // What lies past the tile's tokens or columns is not copied. It reaches only sums that nobody stores.
  DEVICE void fill(u32 stage) {
    if (stage == tile.first_stage || stage % WINDOW_STAGES == 0) {
      at.window.wait_until_empty(shared.window_ring);
      copy_scales(shared.windows[at.window.slot], stage / WINDOW_STAGES);
      at.window.advance();
    }
    at.stage.wait_until_empty(shared.stage_ring);
    copy_codes(shared.stages[at.stage.slot], stage);
    copy_x(shared.stages[at.stage.slot], stage);
    if constexpr (ALIGNED) {
      shared.stage_ring.full[at.stage.slot].arrive_after_copies();
    } else {
      shared.stage_ring.full[at.stage.slot].arrive();
    }
    at.stage.advance();
  }

  // Start a copy of BYTES, of which only the first `needed` may exist.
  template <int BYTES> static DEVICE void copy(void* to, const void* from, u32 needed = BYTES) {
    if constexpr (ALIGNED) {
      cp_async_prefetching<BYTES>(to, from);
    } else {
      _Pragma("unroll 1") for (u32 i = 0; i < math::min(needed, u32(BYTES)); ++i) {
        static_cast<u8*>(to)[i] = static_cast<const u8*>(from)[i];
      }
    }
  }

  // Share out PIECES copies for each of the tile's rows of weights, and call `body` with this thread's.
  template <u32 PIECES, class Body> DEVICE void for_own_pieces(Body body) const {
    constexpr u32 LANES = math::max(next_power_of_two(PIECES), PRODUCERS / QUADS), STRIDE = PRODUCERS / LANES;
    const u32 piece = threadIdx.x % LANES;
    if (piece >= PIECES) return;
    UNROLL for (u32 first_quad = 0; first_quad < QUADS; first_quad += STRIDE) {
      const u32 quad = first_quad + threadIdx.x / LANES;
      UNROLL for (u32 r = 0; r < THREAD_ROWS; ++r) {
        const u32 column = quad * THREAD_COLUMNS + r % THREAD_COLUMNS;
        if (column < tile.columns) body(sources[r / THREAD_COLUMNS], column, r, quad, piece);
      }
    }
  }

  DEVICE void copy_codes(Stage& to, u32 stage) const {
    for_own_pieces<STAGE_PIECES>([&](const Matrix& source, u32 column, u32 r, u32 quad, u32 piece) {
      const u32 in_row = stage * STAGE_PIECES + piece;
      if (K % DEPTH != 0 && in_row >= ROW_PIECES) return;
      const u8* row = source.codes + u64(column) * (16 * ROW_PIECES);
      copy<16>(&to.codes[r][quad][swizzled_piece(piece, quad)], row + 16 * in_row);
    });
  }

  DEVICE void copy_scales(Window& to, u32 window) const {
    for_own_pieces<WINDOW_PITCH / SCALE_COPY_BYTES>([&](const Matrix& source, u32 column, u32 r, u32 quad, u32 piece) {
      const u32 in_window = piece * SCALE_COPY_BYTES;
      const int in_row = window * WINDOW_BYTES + in_window - window_offset(tile.weight_row + column);
      if (in_row >= int(SCALE_ROW_BYTES)) return;
      UNROLL for (u32 plane = 0; plane < SCALE_PLANES; ++plane) {
        const u8* row = (plane ? source.biases : source.scales) + u64(column) * SCALE_ROW_BYTES;
        copy<SCALE_COPY_BYTES>(&to.bytes[plane][r][quad][in_window], row + in_row, SCALE_ROW_BYTES - in_row);
      }
    });
  }

  DEVICE void copy_x(Stage& to, u32 stage) const {
    const u32 first_token = threadIdx.x / 8, piece = threadIdx.x % 8;
    const H* start = operands.x + stage * DEPTH + 8 * piece;
    UNROLL for (u32 i = 0; i < X_COPIES; ++i) {
      const u32 token = first_token + i * X_STRIDE;
      const H* row = static_cast<const H*>(row_address(start, x_rows[i], K * sizeof(H)));
      UNROLL for (u32 part = 0; part < DEPTH / 64; ++part) {
        const bool inside = K % DEPTH == 0 || stage * DEPTH + 64 * part < K;
        if (token < tile.tokens && inside) copy<16>(&to.x[part][token][piece ^ first_token % 8], row + 64 * part);
      }
    }
  }
};
