// Attention on any GPU: a block does one piece of work, and copies the next step's keys and values during this one.
#include "attention/softmax.cuh"

constexpr int THREADS = 2 * ROWS;

union Shared {
  Queries queries;
  struct {
    Keys keys;
    Values values;
  } stages[2];
};

DEVICE void attend(const Problem& p) {
  if (blockIdx.x >= p.pieces()) return;
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes());
  const Work work(p, blockIdx.x);
  const auto request = [&](int step) {
    work.request_keys<THREADS>(shared.stages[step & 1].keys, step);
    work.request_values<THREADS>(shared.stages[step & 1].values, step);
  };

  u32 queries[PADDED_DK / 16][4];
  work.request_queries<THREADS>(shared.queries);
  cp_async_wait_all();
  __syncthreads();
  UNROLL for (int k = 0; k < PADDED_DK / 16; ++k) shared.queries.load_fragment(queries[k], threadIdx.x / 32 * 16, k);
  __syncthreads();
  request(0);

  Softmax softmax(work);
  Outputs outputs = {};
  _Pragma("unroll 1") for (int step = 0; step < work.steps; ++step) {
    cp_async_wait_all();
    __syncthreads();
    if (step + 1 < work.steps) request(step + 1);

    auto& stage = shared.stages[step & 1];
    Scores scores;
    Weights weights;
    stage.keys.multiply_transposed<false>(scores, queries, false);
    softmax.weigh(scores, step);
    softmax.rescale(outputs);
    softmax.round(weights, scores);
    UNROLL for (int k = 0; k < KEYS / 16; ++k) stage.values.multiply<false>(outputs, weights[k], 16 * k, true);
  }
  softmax.store(outputs);
}
