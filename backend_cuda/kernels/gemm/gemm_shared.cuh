// What gemm.cu's producer and consumers share: the layout of shared memory, and the rings that hand it back and forth.
#include "formats.cuh"
#include "gemm/interleave.cuh"
#include "gemm/split.cuh"

using Format = FORMAT;
using Scale = Format::Scale;

constexpr bool DENSE = same<Format, Dense>, SCALED_WEIGHTS = !same<W, H>;
constexpr u32 WEIGHT_BITS = DENSE ? 8 * sizeof(W) : Format::BITS;

// For float32 results, quantized weights are not rounded. A stage lies within one group, whose codes are multiplied as
// they are. The group's scale then applies to that product, and its bias to the stage's sum of x.
constexpr bool SUMMED_X = X_PARTS > 1 && !DENSE;
static_assert(X_PARTS == 1 || (WGMMA_TILES == 1 && DEPTH == 64));

template <u32 WIDTH> using Accumulators = float[WGMMA_TILES][WIDTH / 8][4];

constexpr u32 PRODUCERS = 128, CONSUMERS = 256;

// A consumer thread multiplies two rows of weights for each of its wgmma tiles. They make neighbouring columns of the
// output, which it can then store as a vector. With an epilogue, half of the rows come from each of two matrices.
constexpr u32 QUADS = CONSUMERS / 4;  // Four neighbouring lanes share their rows.
constexpr u32 THREAD_ROWS = 2 * WGMMA_TILES;
constexpr u32 OPERANDS = GATED ? 2 : 1;
constexpr u32 THREAD_COLUMNS = THREAD_ROWS / OPERANDS;
constexpr u32 TILE_COLUMNS = QUADS * THREAD_COLUMNS;

// The row of a tile's weights that makes one of its columns. Parts that have no bit in common may be mapped apart.
__device__ constexpr u32 weight_row_of(u32 column) { return INTERLEAVED_OUT ? interleaved_source(column) : column; }

// A stage is DEPTH of K. Codes move in pieces of 16 bytes.
constexpr u32 K_STAGES = ceil_div(K, DEPTH);
constexpr u32 ROW_PIECES = K * WEIGHT_BITS / 128;
constexpr u32 STAGE_PIECES = DEPTH * WEIGHT_BITS / 128;

// A stage needs only a few bytes of each row's scales, so they move in windows that serve several stages. Where a row
// of scales is no whole number of words, its window starts at the word before, and is a word longer.
constexpr u32 SCALE_PLANES = Format::BIASED ? 2 : 1;
constexpr u32 SCALE_ROW_BYTES = K / Format::GROUP * sizeof(Scale);
constexpr u32 WINDOW_BYTES = 16;
constexpr u32 WINDOW_STAGES = WINDOW_BYTES / sizeof(Scale) * Format::GROUP / DEPTH;
constexpr bool SCALES_STRADDLE = SCALE_ROW_BYTES % 4 != 0;
constexpr u32 WINDOW_PITCH = SCALES_STRADDLE ? WINDOW_BYTES + 4 : WINDOW_BYTES;

// How far into its window a row's scales begin. Rows count from the start of their stack.
DEVICE u32 window_offset(u32 row) { return row * SCALE_ROW_BYTES % 4; }

// Where a row keeps a piece of its codes, so that the eight quads of a warp read different banks.
DEVICE u32 swizzled_piece(u32 piece, u32 quad) {
  constexpr bool POWER_OF_TWO = (STAGE_PIECES & (STAGE_PIECES - 1)) == 0;
  constexpr bool QUAD_READS_TWO = INTERLEAVED_X || WEIGHT_BITS == 32;
  if (QUAD_READS_TWO) return piece ^ (quad % 4 * math::min(STAGE_PIECES, 8u) / 8 * 2);
  return POWER_OF_TWO ? piece ^ (quad % 8 * math::min(STAGE_PIECES, 8u) / 8) : piece;
}

struct StageOperands {
  Words4 x[DEPTH / 64 * X_PARTS][TOKENS][8];  // As `wgmma` needs it.
  Words4 codes[THREAD_ROWS][QUADS][STAGE_PIECES];
};

template <bool SUMMED> struct alignas(1024) StageWith : StageOperands {};
template <> struct alignas(1024) StageWith<true> : StageOperands {
  float x_sums[TOKENS];
};
using Stage = StageWith<SUMMED_X>;

struct alignas(16) Window {
  u8 bytes[SCALE_PLANES][THREAD_ROWS][QUADS][WINDOW_PITCH];
};

// A tile of the output, and the stages of K to add up for it.
struct alignas(16) OutputTile {
  u32 tokens;  // None after the block's last tile.
  u32 first_stage, end_stage;
  u32 expert;
  u32 columns;
  u32 out_column;
  u32 weight_row;  // Its first, counted from the start of the stack.
};

struct Assignment {
  OutputTile tile;
  u32 out_rows[TOKENS];
  // Of rows that are split. They have landed when the tile's first stage is full.
  float x_scales[X_PARTS > 1 ? TOKENS : 2], weight_scales[X_PARTS > 1 ? THREAD_ROWS : 1][X_PARTS > 1 ? QUADS : 2];
};

// A ring of SLOTS buffers. All producer threads arrive when a slot is full, and all consumer warps when it is empty.
template <u32 SLOTS> struct Ring {
  Mbarrier full[SLOTS], empty[SLOTS];

  DEVICE void init() {
    if (threadIdx.x >= SLOTS) return;
    full[threadIdx.x].init(PRODUCERS);
    empty[threadIdx.x].init(CONSUMERS / 32);
  }

  DEVICE void release(u32 slot) {
    __syncwarp();
    empty[slot].arrive_if(threadIdx.x % 32 == 0);
  }
};

// One side's place in a ring.
template <u32 SLOTS> struct Cursor {
  u32 slot = 0, parity = 0;

  DEVICE void wait_until_full(Ring<SLOTS>& ring) const { ring.full[slot].wait(parity); }
  DEVICE void wait_until_empty(Ring<SLOTS>& ring) const { ring.empty[slot].wait(parity ^ 1); }

  DEVICE void advance() {
    const bool wraps = slot == SLOTS - 1;
    slot = wraps ? 0 : slot + 1;
    parity ^= wraps;
  }
};

struct Cursors {
  Cursor<STAGES> stage;
  Cursor<WINDOWS> window;
  Cursor<ASSIGNMENTS> assignment;
};

struct Shared {
  Stage stages[STAGES];
  Window windows[WINDOWS];
  Assignment assignments[ASSIGNMENTS];
  Ring<STAGES> stage_ring;
  Ring<WINDOWS> window_ring;  // A window is full when its first stage is.
  Ring<ASSIGNMENTS> assignment_ring;
};
static_assert(sizeof(Shared) <= SHARED, "the planner reserves too little shared memory");
