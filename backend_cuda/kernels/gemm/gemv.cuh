// A block's share of a quantized product with a few COLUMNS of activations, where reading the weights is the cost.
//
// `split_k` warps split each tile of ROWS rows along K. A warp keeps STAGES slabs on their way to its own ring in shared
// memory, so the loop has no barrier, and the first can load before the activations exist.
#include "gemm/direct.cuh"

// Each tile's sums, one set for each way.
template <int COLUMNS, int ROWS> struct Sums {
  float at[COLUMNS][ROWS + (COLUMNS > 1)];

  // After a barrier: one result, whose activations came as TERMS columns. Only the first `used` split_k had work.
  template <int TERMS> static DEVICE float total(const Sums* sums, u32 split_k, u32 used, u32 token, u32 row) {
    float sum = 0;
    UNROLL for (u32 i = 0; i < 8 * TERMS; ++i) {
      if (i % 8 < used) sum += sums[row / ROWS * split_k + i % 8].at[token * TERMS + i / 8][row % ROWS];
    }
    return sum;
  }
};

// WHOLE says that the rows are a multiple of ROWS.
template <class F, class H, int K, int COLUMNS, int ROWS, int DEPTH, int STAGES, Pairing PAIRING, bool WHOLE> struct Gemv {
  using Format = F;
  using Half = H;
  using Tile = Slab<F, H, ROWS, DEPTH, K, true, PAIRING>;
  using Copy = Direct<F, Tile, ROWS, WHOLE, (STAGES > 1)>;
  using Results = Sums<COLUMNS, ROWS>;
  static constexpr int WIDTH = K, ALL_COLUMNS = COLUMNS;
  static constexpr u32 WARPS = 8, RUNS = ceil_div(COLUMNS, 8);
  using Rings = typename Tile::Shared[WARPS][STAGES];

  Weights<F> w;  // From the block's first row.
  int rows;
  u32 log2_split_k;

  DEVICE u32 way() const { return threadIdx.x / 32 & ((1 << log2_split_k) - 1); }

  // A warp's slab. It changes in place: NVRTC 13.0 may never finish a loop that copies it.
  struct Place {
    int row;
    u32 k;
    DEVICE explicit Place(const Gemv& share) : row(threadIdx.x / 32 >> share.log2_split_k), k(share.way() * DEPTH) {
      row = k < K ? row * ROWS : share.rows;
    }
  };
  DEVICE void advance(Place& at) const {
    const bool wraps = (at.k += DEPTH << log2_split_k) >= K;
    at.row += wraps ? WARPS * ROWS >> log2_split_k : 0, at.k = wraps ? way() * DEPTH : at.k;
  }

  DEVICE void request(typename Tile::Shared& slab, const Place& at) const {
    if (at.row < rows) Copy::request(slab, w, at.row, rows - at.row, at.k);
    cp_async_commit();
  }

  DEVICE void start(Rings& rings) const {
    Place at(*this);
    _Pragma("unroll 1") for (int i = 0; i < STAGES; ++i, advance(at)) request(rings[threadIdx.x / 32][i], at);
  }

  // Order eight activations as the codes are: 0 4 1 5 2 6 3 7, unless those pair NEIGHBOURS.
  static DEVICE Words4 paired(const Words4& x) {
    Words4 apart;
    UNROLL for (int i = 0; i < 4; ++i) apart.at[i] = __byte_perm(x.at[i / 2], x.at[2 + i / 2], i % 2 ? 0x7632 : 0x5410);
    return PAIRING == NEIGHBOURS ? x : apart;
  }

  // x has `columns` rows, PITCH apart, which are PAIRED already or else in their own order. Loading a
  // slab's activations EARLY hides their latency, but takes many registers.
  template <int PITCH, bool PAIRED, bool EARLY> DEVICE void multiply(Rings& rings, const H* x, u32 columns, Results* out) const {
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    Place at(*this), ahead(*this);
    UNROLL for (int i = 0; i < STAGES; ++i) advance(ahead);
    float sums[Tile::TILES][RUNS][4] = {};
    _Pragma("unroll 1") for (u32 stage = 0; at.row < rows; stage = stage + 1 < STAGES ? stage + 1 : 0) {
      const auto load = [&](u32 j, int chunk) {
        const H* from = x + (math::min(8 * j + g, columns - 1) * PITCH + at.k + 8 * t);
        const bool inside = !Tile::RAGGED || at.k + DEPTH <= K || 32 * chunk + (K % 32 ? 8 * t : 0) < K % DEPTH;
        return inside ? reinterpret_cast<const Words4*>(from)[4 * chunk] : Words4{};
      };
      Words4 b[RUNS][DEPTH / 32];
      UNROLL for (u32 j = 0; j < RUNS * EARLY; ++j) {
        UNROLL for (int chunk = 0; chunk < DEPTH / 32; ++chunk) b[j][chunk] = load(j, chunk);
      }
      const auto activations = [&](int j, int chunk) {
        const Words4 unit = EARLY ? b[j][chunk] : load(j, chunk);
        return PAIRED ? unit : paired(unit);
      };
      auto& slab = rings[threadIdx.x / 32][stage];
      cp_async_wait<STAGES - 1>();
      Copy::settle(slab, w, at.k);
      Tile::template multiply<RUNS>(slab, activations, sums);
      __syncwarp();
      request(slab, ahead);
      const int row = at.row;
      advance(at), advance(ahead);
      if (at.row != row) {
        auto& own = out[(u32(row) / ROWS << log2_split_k) + way()];
        UNROLL for (int i = 0; i < 4 * Tile::TILES * RUNS; ++i) {
          const int tile = i / 4 / RUNS, j = i / 4 % RUNS, column = 8 * j + 2 * t + i % 2;
          if (column < COLUMNS) own.at[column][Tile::row_of(tile, i % 4 / 2)] = sums[tile][j][i % 4];
          sums[tile][j][i % 4] = 0;
        }
      }
    }
  }
};
