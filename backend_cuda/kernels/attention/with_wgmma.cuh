// Attention on Hopper. Blocks are persistent. The last warpgroup copies operands into shared memory, running ahead into
// the next piece of work, and each of the others takes 64 rows.
//
// A consumer weighs one step's scores while the tensor cores multiply the step before by its values. Consumers also
// take turns to start their products, so that one has the tensor cores while the other weighs.
#include "attention/softmax.cuh"

constexpr int WARPGROUP = 128, CONSUMERS = ROWS / 64, THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
constexpr int FIRST_TURN = 1;  // A named barrier for each consumer.

struct Barriers {
  Mbarrier full, empty;
};

struct Shared {
  Queries queries[1];
  Keys keys[STAGES];
  Values values[STAGES];
  Barriers query_barriers[1], key_barriers[STAGES], value_barriers[STAGES];
};

// One thread's position in a ring of matrices.
template <class Matrix, int SIZE> struct Ring {
  Matrix (&matrices)[SIZE];
  Barriers (&barriers)[SIZE];
  u32 slot = 0, parity = 0;

  DEVICE Ring(Matrix (&matrices)[SIZE], Barriers (&barriers)[SIZE]) : matrices(matrices), barriers(barriers) {}

  DEVICE void init() {
    UNROLL for (Barriers& each : barriers) {
      each.full.init(WARPGROUP);
      each.empty.init(CONSUMERS * WARPGROUP / 32);
    }
  }

  template <class Request> DEVICE void fill(Request request) {
    barriers[slot].empty.wait(parity ^ 1);
    request(matrices[slot]);
    barriers[slot].full.arrive_after_copies();
    advance();
  }

  DEVICE Matrix& current() { return matrices[slot]; }

  // The copies have landed by the time that the barrier hears of them, so wgmma needs no proxy fence.
  DEVICE Matrix& wait() {
    barriers[slot].full.wait(parity);
    return current();
  }

  DEVICE void release() {
    if (threadIdx.x % 32 == 0) barriers[slot].empty.arrive();
    advance();
  }

 private:
  DEVICE void advance() {
    if (++slot < SIZE) return;
    slot = 0;
    parity ^= 1;
  }
};

struct Pipeline {
  Ring<Queries, 1> queries;
  Ring<Keys, STAGES> keys;
  Ring<Values, STAGES> values;
};

// Pieces come longest first, so they are dealt to the blocks forwards and backwards in turn.
DEVICE int piece(int round) { return round * gridDim.x + (round & 1 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

DEVICE void produce(const Work& work, Pipeline& pipeline) {
  _Pragma("unroll 1") for (int step = 0; step <= work.steps; ++step) {
    if (step < work.steps) pipeline.keys.fill([&](Keys& to) { work.request_keys<WARPGROUP>(to, step); });
    if (step == 0) {
      pipeline.queries.fill([&](Queries& to) { work.request_queries<WARPGROUP>(to); });
    } else {
      pipeline.values.fill([&](Values& to) { work.request_values<WARPGROUP>(to, step - 1); });
    }
  }
}

DEVICE void wait_for_turn(int consumer) {
  if constexpr (CONSUMERS > 1) named_barrier_sync(FIRST_TURN + consumer, 2 * WARPGROUP);
}

DEVICE void pass_turn(int consumer) {
  if constexpr (CONSUMERS > 1) named_barrier_arrive(FIRST_TURN + (consumer + 1) % CONSUMERS, 2 * WARPGROUP);
}

DEVICE void consume(const Work& work, Pipeline& pipeline, int consumer) {
  Softmax softmax(work);
  Scores scores;
  Weights weights;
  Outputs outputs = {};
  Queries& queries = pipeline.queries.wait();

  const auto start_scores = [&] {
    Keys& keys = pipeline.keys.current();
    wgmma_fence();
    keys.multiply_transposed(scores, queries, 64 * consumer);
    wgmma_commit();
  };
  const auto weigh_scores = [&](int step) {
    wgmma_pin<KEYS / 8>(scores);
    pipeline.keys.release();
    if (step + 1 == work.steps) pipeline.queries.release();
    softmax.weigh(scores, step);
    // This wait ends a basic block. Without it here, ptxas waits for the outputs before it weighs the scores.
    wgmma_pin<KEYS / 8>(scores);
    if (step + 1 < work.steps) pipeline.keys.wait();
  };
  const auto start_outputs = [&] {
    Values& values = pipeline.values.wait();
    wgmma_pin<PADDED_DV / 8>(outputs);
    wgmma_fence();
    UNROLL for (int k = 0; k < KEYS / 16; ++k) values.multiply<true>(outputs, weights[k], 16 * k, true);
    wgmma_commit();
  };
  const auto finish_outputs = [&] {
    wgmma_wait<0>();
    wgmma_pin<PADDED_DV / 8>(outputs);
    pipeline.values.release();
  };

  pipeline.keys.wait();
  start_scores();
  wgmma_wait<0>();
  weigh_scores(0);
  softmax.round(weights, scores);
  _Pragma("unroll 1") for (int step = 1; step < work.steps; ++step) {
    wait_for_turn(consumer);
    start_scores();
    softmax.rescale(outputs);
    start_outputs();
    pass_turn(consumer);
    wgmma_wait<1>();
    weigh_scores(step);
    finish_outputs();
    softmax.round(weights, scores);
  }
  softmax.rescale(outputs);
  start_outputs();
  finish_outputs();
  softmax.store(outputs);
}

DEVICE void attend(const Problem& p) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes());
  Pipeline pipeline{{shared.queries, shared.query_barriers}, {shared.keys, shared.key_barriers}, {shared.values, shared.value_barriers}};
  if (threadIdx.x == 0) {
    pipeline.queries.init();
    pipeline.keys.init();
    pipeline.values.init();
  }
  __syncthreads();

  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // So that the compiler knows that a warp agrees.
  if (warpgroup == CONSUMERS) {
    if constexpr (CONSUMERS > 1) setmaxnreg_decrease<PRODUCER_REGISTERS>();
    _Pragma("unroll 1") for (int round = 0; piece(round) < p.pieces(); ++round) produce(Work(p, piece(round)), pipeline);
    cp_async_wait_all();
  } else {
    if constexpr (CONSUMERS > 1) setmaxnreg_increase<CONSUMER_REGISTERS>();
    if (warpgroup == CONSUMERS - 1) pass_turn(warpgroup);
    _Pragma("unroll 1") for (int round = 0; piece(round) < p.pieces(); ++round) consume(Work(p, piece(round)), pipeline, warpgroup);
    if (warpgroup == 0) wait_for_turn(warpgroup);  // The last turn was passed to no one.
  }
}
