// A GEMV's halves, before and after the wait for its activations. They are out of line, so that all GEMVs of one
// format and width share their code. G is a Gemv, and `at` is where the block keeps its GemvBlock in shared memory.
#include "megakernel/phase.cuh"
#include "gemm/gemv.cuh"

template <class G> struct GemvBlock {
  using F = typename G::Format;
  using H = typename G::Half;
  typename G::Rings rings;
  u64 codes, scales, biases;
  int rows;
  u32 log2_split_k;

  static DEVICE Weights<F> weights(u64 codes, u64 scales, u64 biases) {
    using Scale = const typename F::Scale;
    return {global_pointer<const u32>(codes), global_pointer<Scale>(scales), global_pointer<Scale>(biases), G::WIDTH};
  }

  // Start loading the weights. The addresses are of the whole stack, in which the block's rows begin at `first`.
  static __device__ __noinline__ void start(u32 at, u64 codes, u64 scales, u64 biases, u32 first, int rows,
                                            u32 log2_split_k) {
    GemvBlock& own = *local<GemvBlock>(at);
    const u64 skipped_scales = u64(first) * (G::Tile::K_GROUPS * sizeof(typename F::Scale));
    codes += u64(first) * (G::Tile::K_WORDS * sizeof(u32));
    scales += skipped_scales;
    biases += skipped_scales;
    G{weights(codes, scales, biases), rows, log2_split_k}.start(own.rings);
    if (threadIdx.x == 0) {
      own.codes = codes;
      own.scales = scales;
      own.biases = biases;
      own.rows = rows;
      own.log2_split_k = log2_split_k;
    }
  }

  // Copy activations to shared memory, and pair them as the codes are. Lane c has the `row` of x for column c, if any.
  template <int PITCH> static __device__ __noinline__ void stage(u32 to, u64 address, int row) {
    constexpr u32 UNITS = G::WIDTH / 8;  // Of eight activations, in a column.
    constexpr u32 MAX_IN_FLIGHT = 8, BATCH = math::min(ceil_div(G::ALL_COLUMNS * UNITS, u32(THREADS)), MAX_IN_FLIGHT);
    const u32 used = warp_reduce<32>(u32(row >= 0), Sum{}) * UNITS;
    _Pragma("unroll 1") for (u32 first = threadIdx.x; first - threadIdx.x < used; first += BATCH * THREADS) {
      Words4 units[BATCH] = {};
      UNROLL for (u32 i = 0, at = first; i < BATCH; ++i, at += THREADS) {
        const u32 source = __shfl_sync(ALL_LANES, row, at / UNITS % 32) * UNITS + at % UNITS;
        if (at < used) units[i] = global_pointer<const Words4>(address)[source];
      }
      UNROLL for (u32 i = 0, at = first; i < BATCH; ++i, at += THREADS) {
        if (at < used) local<Words4>(to)[at / UNITS * (PITCH / 8) + at % UNITS] = G::paired(units[i]);
      }
    }
  }

  // x is at `address`: if STAGED, in shared memory and paired as the codes are, else in global memory.
  template <int PITCH, bool STAGED> static __device__ __noinline__ void multiply(u32 at, u64 address, u32 sums) {
    GemvBlock& own = *local<GemvBlock>(at);
    const H* x = STAGED ? local<const H>(address) : global_pointer<const H>(address);
    const G gemv{weights(own.codes, own.scales, own.biases), own.rows, own.log2_split_k};
    gemv.template multiply<PITCH, STAGED, false>(own.rings, x, G::ALL_COLUMNS, local<typename G::Results>(sums));
  }
};
