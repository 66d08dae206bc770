// A block's part of a quantized product with a few COLUMNS of activations, where reading the weights is the cost.
//
// `split_k` warps split each ROWS rows along K. A warp keeps STAGES warp tiles on their way to its own ring in shared
// memory, so the loop has no barrier, and the first can load before the activations exist.
#include "gemm/async_tile.cuh"

// One warp's sums for ROWS rows, over its split of K.
template <int COLUMNS, int ROWS> struct Sums {
  static constexpr u32 MAX_SPLIT_K = 8;

  float at[COLUMNS][ROWS + (COLUMNS > 1)];

  // After a barrier: one result, whose activations came as PARTS columns. Only the first `used` splits had work.
  template <int PARTS> static DEVICE float total(const Sums* sums, u32 split_k, u32 used, u32 token, u32 row) {
    float sum = 0;
    UNROLL for (u32 part = 0; part < PARTS; ++part) {
      UNROLL for (u32 split = 0; split < MAX_SPLIT_K; ++split) {
        if (split < used) sum += sums[row / ROWS * split_k + split].at[token * PARTS + part][row % ROWS];
      }
    }
    return sum;
  }
};

// WHOLE says that the rows are a multiple of ROWS.
template <class F, class H, int K, int COLUMNS, int ROWS, int DEPTH, int STAGES, Pairing PAIRING, bool WHOLE> struct Gemv {
  using Format = F;
  using Half = H;
  using Tile = WarpTile<F, H, ROWS, DEPTH, K, true, PAIRING>;
  using Copy = AsyncTile<F, Tile, ROWS, WHOLE, (STAGES > 1)>;
  using Results = Sums<COLUMNS, ROWS>;
  static constexpr int WIDTH = K, ALL_COLUMNS = COLUMNS;
  static constexpr u32 WARPS = 8, RUNS = ceil_div(COLUMNS, 8);
  using Rings = typename Tile::Shared[WARPS][STAGES];

  Weights<F> w;  // From the block's first row.
  int rows;
  u32 log2_split_k;

  DEVICE u32 own_split() const { return threadIdx.x / 32 & ((1 << log2_split_k) - 1); }

  // Where a warp's tile starts. It changes in place: NVRTC 13.0 may never finish a loop that copies it.
  struct TileStart {
    int row;
    u32 k;
    DEVICE explicit TileStart(const Gemv& gemv) : row(threadIdx.x / 32 >> gemv.log2_split_k), k(gemv.own_split() * DEPTH) {
      row = k < K ? row * ROWS : gemv.rows;
    }
  };

  DEVICE void advance(TileStart& at) const {
    at.k += DEPTH << log2_split_k;
    const bool wraps = at.k >= K;
    at.row += wraps ? WARPS * ROWS >> log2_split_k : 0;
    at.k = wraps ? own_split() * DEPTH : at.k;
  }

  DEVICE void request(typename Tile::Shared& tile, const TileStart& at) const {
    if (at.row < rows) Copy::request(tile, w, at.row, rows - at.row, at.k);
    cp_async_commit();
  }

  DEVICE void start(Rings& rings) const {
    TileStart at(*this);
    _Pragma("unroll 1") for (int stage = 0; stage < STAGES; ++stage) {
      request(rings[threadIdx.x / 32][stage], at);
      advance(at);
    }
  }

  // Order eight activations as the codes are: 0 4 1 5 2 6 3 7, unless those pair NEIGHBOURS.
  static DEVICE Words4 paired(const Words4& x) {
    Words4 apart;
    UNROLL for (int i = 0; i < 4; ++i) apart.at[i] = __byte_perm(x.at[i / 2], x.at[2 + i / 2], i % 2 ? 0x7632 : 0x5410);
    return PAIRING == NEIGHBOURS ? x : apart;
  }

  // x has `columns` rows, PITCH apart, which are PAIRED already or else in their own order. Loading a tile's
  // activations EARLY hides their latency, but takes many registers.
  template <int PITCH, bool PAIRED, bool EARLY>
  DEVICE void multiply(Rings& rings, const H* x, u32 columns, Results* out) const {
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    TileStart at(*this), ahead(*this);
    UNROLL for (int i = 0; i < STAGES; ++i) advance(ahead);
    float sums[Tile::MMA_TILES][RUNS][4] = {};
    _Pragma("unroll 1") for (u32 stage = 0; at.row < rows; stage = stage + 1 < STAGES ? stage + 1 : 0) {
      const auto load = [&](u32 j, int chunk) {
        const H* from = x + (math::min(8 * j + g, columns - 1) * PITCH + at.k + 8 * t);
        const u32 in_tile = 32 * chunk + (K % 32 ? 8 * t : 0);
        const bool inside = !Tile::RAGGED || at.k + DEPTH <= K || in_tile < K % DEPTH;
        return inside ? reinterpret_cast<const Words4*>(from)[4 * chunk] : Words4{};
      };
      Words4 early[RUNS][DEPTH / 32];
      if constexpr (EARLY) {
        UNROLL for (u32 j = 0; j < RUNS; ++j) {
          UNROLL for (int chunk = 0; chunk < DEPTH / 32; ++chunk) early[j][chunk] = load(j, chunk);
        }
      }
      const auto activations = [&](int j, int chunk) {
        const Words4 unit = EARLY ? early[j][chunk] : load(j, chunk);
        return PAIRED ? unit : paired(unit);
      };
      auto& tile = rings[threadIdx.x / 32][stage];
      cp_async_wait<STAGES - 1>();
      Copy::settle(tile, w, at.k);
      Tile::template multiply<RUNS>(tile, activations, sums);
      __syncwarp();
      request(tile, ahead);
      const int row = at.row;
      advance(at);
      advance(ahead);
      if (at.row != row) hand_over(sums, out[(u32(row) / ROWS << log2_split_k) + own_split()]);
    }
  }

  // Move a warp's sums to shared memory, and start them again.
  static DEVICE void hand_over(float (&sums)[Tile::MMA_TILES][RUNS][4], Results& to) {
    UNROLL for (int tile = 0; tile < Tile::MMA_TILES; ++tile) {
      UNROLL for (int j = 0; j < RUNS; ++j) {
        UNROLL for (int i = 0; i < 4; ++i) {
          const int column = 8 * j + threadIdx.x % 4 * 2 + i % 2;
          if (column < COLUMNS) to.at[column][Tile::row_of(tile, i / 2)] = sums[tile][j][i];
          sums[tile][j][i] = 0;
        }
      }
    }
  }
};
