// A block's share of a quantized product: some tiles of ROWS rows, times a few COLUMNS of activations.
//
// The warps take the slabs in turn, so together they read each row in order. `ahead` tiles are kept on their way to
// L2. The functions are out of line, so that all products of one format and width share their code.
#include "chain/phase.cuh"
#include "slab.cuh"

template <class F, class H, int K, int COLUMNS, int ROWS, int DEPTH> struct Matvec {
  using Tile = Slab<F, H, ROWS, DEPTH, K, true>;
  static constexpr u32 SLABS = ceil_div(K, DEPTH), WAYS = least(SLABS, u32(WARPS)), RUNS = ceil_div(COLUMNS, 8);
  using Sums = float[WAYS][COLUMNS][ROWS];

  // The block's own rows. One Sums for each tile follows this in shared memory.
  struct Shared {
    typename Tile::Shared slabs[WARPS];
    u64 codes, scales, biases;
    int rows, ahead;

    DEVICE Weights<F> weights() const {
      using Scale = const typename F::Scale;
      return {global_pointer<const u32>(codes), global_pointer<Scale>(scales), global_pointer<Scale>(biases), K};
    }
    DEVICE Sums* sums() { return reinterpret_cast<Sums*>(this + 1); }
  };

  static DEVICE void fetch(Tile& tile, const Weights<F>& w, int rows, u32 slab) {
    const u32 first = slab / SLABS * ROWS;
    tile.fetch(w.from_row(first), rows - int(first), slab % SLABS * DEPTH);
  }

  static DEVICE void prefetch_rows(const Weights<F>& w, int rows, u32 thread, u32 threads) {
    if (rows <= 0) return;
    prefetch(w.codes, rows * Tile::K_WORDS * 4, thread, threads);
    prefetch(w.scales, rows * Tile::K_GROUPS * sizeof(*w.scales), thread, threads);
    if constexpr (F::BIASED) prefetch(w.biases, rows * Tile::K_GROUPS * sizeof(*w.biases), thread, threads);
  }

  // Load each warp's first slab. Call it before waiting for the activations. The addresses are of the whole stack.
  static __device__ __noinline__ void start(u32 at, u64 codes, u64 scales, u64 biases, u32 first, int rows, int ahead) {
    Shared& shared = *local<Shared>(at);
    const u64 skipped = u64(first) * (Tile::K_GROUPS * sizeof(typename F::Scale));
    codes += u64(first) * (4 * Tile::K_WORDS), scales += skipped, biases += skipped;
    using Scale = const typename F::Scale;
    const Weights<F> w{global_pointer<const u32>(codes), global_pointer<Scale>(scales), global_pointer<Scale>(biases), K};
    Tile tile;
    fetch(tile, w, rows, threadIdx.x / 32);
    prefetch_rows(w, least(rows, ahead * ROWS), threadIdx.x, THREADS);
    if (threadIdx.x == 0) shared.codes = codes, shared.scales = scales, shared.biases = biases, shared.rows = rows, shared.ahead = ahead;
    tile.commit(shared.slabs[threadIdx.x / 32]);
  }

  // x has COLUMNS rows, PITCH apart, at `address` in shared memory if STAGED, else in global memory.
  template <int PITCH, bool STAGED> static __device__ __noinline__ void multiply(u32 at, u64 address) {
    Shared& shared = *local<Shared>(at);
    const H* x = STAGED ? local<const H>(address) : global_pointer<const H>(address);
    const Weights<F> w = shared.weights();
    const int rows = shared.rows, ahead = shared.ahead;
    const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const u32 end = ceil_div(u32(rows), u32(ROWS)) * SLABS;
    Tile tile;
    float sums[Tile::TILES][RUNS][4] = {};
    _Pragma("unroll 1") for (u32 slab = warp; slab < end; slab += WARPS) {
      const u32 own = slab / SLABS, way = slab % SLABS, k = way * DEPTH + 8 * t;
      const bool more = slab + WARPS < end;
      if (more) fetch(tile, w, rows, slab + WARPS);
      if (const int next = (own + ahead) * ROWS; ahead && way == 0) {
        prefetch_rows(w.from_row(next), least(rows - next, ROWS), threadIdx.x % 32, 32);
      }
      const auto activations = [&](int j, int chunk) {
        const H* from = x + (least(8 * j + g, COLUMNS - 1u) * PITCH + k) + 32 * chunk;
        return !Tile::RAGGED || k + 32 * chunk < K ? *reinterpret_cast<const Words4*>(from) : Words4{};
      };
      Tile::template multiply<RUNS>(shared.slabs[warp], activations, sums);
      if (way + WARPS >= SLABS) {
        UNROLL for (int i = 0; i < 4 * Tile::TILES * RUNS; ++i) {
          const int part = i / 4 / RUNS, j = i / 4 % RUNS, column = 8 * j + 2 * t + i % 2;
          float& sum = sums[part][j][i % 4];
          if (column < COLUMNS) shared.sums()[own][way % WARPS][column][Tile::row_of(part, i % 4 / 2)] = sum;
          sum = 0;
        }
      }
      if (more) tile.commit(shared.slabs[warp]);
    }
  }

  // After a barrier: one result, whose activations came as TERMS columns.
  template <int TERMS> static DEVICE float result(u32 at, u32 token, u32 row) {
    const Sums& sums = local<Shared>(at)->sums()[row / ROWS];
    float sum = 0;
    UNROLL for (int i = 0; i < WAYS * TERMS; ++i) sum += sums[i % WAYS][token * TERMS + i / WAYS][row % ROWS];
    return sum;
  }
};
