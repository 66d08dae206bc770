// A block's share of a quantized product: up to TILES tiles of ROWS rows, times a few COLUMNS of activations.
//
// The warps take the slabs in turn, so together they read each row in order. AHEAD tiles are kept on their way to L2.
#include "chain/phase.cuh"
#include "slab.cuh"

template <class F, class H, int K, int COLUMNS, int ROWS, int DEPTH, int TILES, int AHEAD> struct Matvec {
  using Tile = Slab<F, H, ROWS, DEPTH, K, true>;
  static constexpr u32 SLABS = ceil_div(K, DEPTH), WAYS = least(SLABS, u32(WARPS)), RUNS = ceil_div(COLUMNS, 8);

  struct Shared {
    typename Tile::Shared slabs[WARPS];
    float sums[TILES][WAYS][COLUMNS][ROWS];
  };

  Shared& shared;
  const Weights<F> w;
  const int rows;
  Tile tile;

  // Starts the first loads, so build it before waiting for the activations.
  DEVICE Matvec(Shared& shared, Weights<F> w, int rows) : shared(shared), w(w), rows(rows) {
    fetch(threadIdx.x / 32);
    prefetch_tiles(0, AHEAD, threadIdx.x, THREADS);
  }

  DEVICE void fetch(u32 slab) {
    const u32 first = slab / SLABS * ROWS;
    tile.fetch(w.from_row(first), rows - int(first), slab % SLABS * DEPTH);
  }

  DEVICE void prefetch_tiles(int first, int count, u32 thread, u32 threads) const {
    const int some = least(rows - first * ROWS, count * ROWS);
    if (some <= 0) return;
    const auto from = w.from_row(first * ROWS);
    prefetch(from.codes, some * Tile::K_WORDS * 4, thread, threads);
    prefetch(from.scales, some * Tile::K_GROUPS * sizeof(*w.scales), thread, threads);
    if constexpr (F::BIASED) prefetch(from.biases, some * Tile::K_GROUPS * sizeof(*w.biases), thread, threads);
  }

  // x has COLUMNS rows, PITCH apart, in shared or global memory.
  template <int PITCH> DEVICE void multiply(const H* x) {
    const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const u32 end = ceil_div(u32(rows), u32(ROWS)) * SLABS;
    float sums[Tile::TILES][RUNS][4] = {};
    _Pragma("unroll 1") for (u32 slab = warp; slab < end; slab += WARPS) {
      const u32 own = slab / SLABS, way = slab % SLABS, k = way * DEPTH + 8 * t;
      tile.commit(shared.slabs[warp]);
      if (slab + WARPS < end) fetch(slab + WARPS);
      if (AHEAD && AHEAD < TILES && way == 0) prefetch_tiles(own + AHEAD, 1, threadIdx.x % 32, 32);
      const auto activations = [&](int j, int chunk) {
        const H* from = x + (least(8 * j + g, COLUMNS - 1u) * PITCH + k) + 32 * chunk;
        return !Tile::RAGGED || k + 32 * chunk < K ? *reinterpret_cast<const Words4*>(from) : Words4{};
      };
      Tile::template multiply<RUNS>(shared.slabs[warp], activations, sums);
      if (way + WARPS < SLABS) continue;
      UNROLL for (int i = 0; i < 4 * Tile::TILES * RUNS; ++i) {
        const int part = i / 4 / RUNS, j = i / 4 % RUNS, column = 8 * j + 2 * t + i % 2;
        if (column < COLUMNS) shared.sums[own][way % WARPS][column][Tile::row_of(part, i % 4 / 2)] = sums[part][j][i % 4];
        sums[part][j][i % 4] = 0;
      }
    }
  }

  // After a barrier: one result, whose activations came as TERMS columns.
  template <int TERMS> DEVICE float result(u32 token, u32 row) const {
    float sum = 0;
    UNROLL for (int i = 0; i < WAYS * TERMS; ++i) sum += shared.sums[row / ROWS][i % WAYS][token * TERMS + i / WAYS][row % ROWS];
    return sum;
  }
};
