// x @ w.T on Hopper for any number of rows, dense or grouped by expert. It decodes the weights as it goes.
//
// Blocks are persistent. One warpgroup copies operands into a ring of stages, and runs ahead across tiles while two
// others multiply. ops/gemm.py describes the operands.
//
// Parameters:
//   FORMAT, H, OUT, K        the weights' format, the types of x and out, and the length of a row
//   W, X_PARTS               the type of Dense weights, or else H; 2 if x is split, with `x_scales` in EXTRA_PARAMETERS
//   MATRICES, WEIGHT_*       how many matrices share x; their parameters, and those as a list of `Matrix`
//   GATED, EXTRA_*           whether a function `epilogue` joins two matrices' sums; its own inputs
//   ROUTED                   whether route.cu has grouped the rows by expert
//   INDEXED                  whether `x_indices`, among EXTRA_PARAMETERS, names each row's row of x
//   INTERLEAVED_X, _OUT      whether the columns of x, and of out, are in the order of interleave.cuh
//   WHOLE, VIEWS             whether every width is a multiple of 4; whether inputs may be unaligned
//   TOKENS, TOKEN_STEP       the most rows of x in a tile, and the step by which wgmma narrows for fewer
//   WGMMA_TILES              a consumer warpgroup's tiles of 64 rows of weights
//   DEPTH, BATCH, STAGES, WINDOWS, ASSIGNMENTS, SHARED, BAND    see gemm_shared.cuh and tuning/gemm.py
#include "gemm/gemm_consumer.cuh"
#include "gemm/gemm_producer.cuh"

// Parameters of these names hide them.
constexpr const u32* x_indices = nullptr;
constexpr const float* x_scales = nullptr;

constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

// If ROUTED, `table` is route.cu's. Otherwise there are `per_token` rows for each of table[0] tokens, or
// `max_rows` if `per_token` is 0.
extern "C" __global__ void __launch_bounds__(PRODUCERS + CONSUMERS, 1)
    KERNEL(const H* x, WEIGHT_PARAMETERS, const u32* table EXTRA_PARAMETERS, OUT* __restrict__ out,
           int width0, int width1, int width2, int width3, int out_width, int per_token, int max_rows, int max_groups,
           int x_repeats, int x_count, int splits) {
  const u32 rows = per_token && !ROUTED ? math::min(table[0] * per_token, u32(max_rows)) : max_rows;
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes());
  shared.stage_ring.init();
  shared.window_ring.init();
  shared.assignment_ring.init();
  __syncthreads();
  follow_earlier_kernels();

  if (uniform(threadIdx.x / PRODUCERS) == 0) {
    setmaxnreg_decrease<PRODUCER_REGISTERS>();
    const Operands operands{
        x,
        {WEIGHT_MATRICES},
        {u32(width0), u32(width1), u32(width2), u32(width3)},
        {table, u32(max_groups), TOKENS},
        x_indices,
        x_scales,
        rows,
        u32(max_rows),
        u32(x_repeats),
        u32(x_count),
        u32(splits),
    };
    if (VIEWS && !is_aligned(operands)) {
      Producer<!VIEWS>(shared, operands).run();
    } else {
      Producer<true>(shared, operands).run();
    }
  } else {
    setmaxnreg_increase<CONSUMER_REGISTERS>();
    Consumer(shared).run(out, out_width, [&](float first, float second, u32 column, u32 expert) {
      return epilogue(first, second, column, expert EXTRA_ARGUMENTS);
    });
  }
}
