// The gated delta rule on the tensor cores, CHUNK tokens at a time. chunk.cuh has the algebra.
//
// A block takes 32 rows of one head's state through the sequence. Each of SLOTS producer warps prepares every
// SLOTS-th chunk in its own slot of shared memory. Each of four consumer warps keeps 8 rows of the state in float32.
// They enter a product as 16 rows of bf16, the hi terms above the lo terms, and the halves of the result are added.
//
// Parameters: the types Q, K, V, G, BETA, STATE and NEW_STATE; DK; PER_CHANNEL decay; CHUNK; SLOTS; WGMMA.
// V is a half-precision type, and so are Q and K, as bf16, unless PER_CHANNEL. If `tokens` is 0, integers[0] has it.
#include "delta/chunk_producer.cuh"

constexpr int CONSUMERS = 128, THREADS = CONSUMERS + 32 * SLOTS;
constexpr int FULL = 0, EMPTY = 8;  // The first of each kind of named barrier.
constexpr int AT_BARRIER = CONSUMERS + 32;
static_assert(SLOTS <= EMPTY);

// A lane has one row's columns 8 j + 2 (lane % 4) and the next, at [j].
using StateRow = float[DK / 8][2];

// Make a row the left side of a product, with its hi terms above its lo terms.
template <int N> DEVICE void stack_terms(u32 (&a)[N / 2][4], const float (&row)[N][2]) {
  UNROLL for (int j = 0; j < N; ++j) {
    const HiLo pair(row[j][0], row[j][1]);
    a[j / 2][j % 2 * 2] = pair.hi;
    a[j / 2][j % 2 * 2 + 1] = pair.lo;
  }
}

DEVICE float add_terms(const float (&product)[4], int i) { return product[i] + product[2 + i]; }

// A lane's values for the tokens 8 j + 2 (lane % 4) and the next, at [j].
constexpr int GROUPS = CHUNK / 8;
using ByToken = float[GROUPS][2];

// d = x * (the matrix's rows from `first_row` on), plus d if `add`.
template <bool ASYNC, class Matrix, int N>
DEVICE void multiply(float (&d)[N][4], const u32 (&x)[CHUNK / 16][4], Matrix& matrix, int first_row, bool add) {
  UNROLL for (int k = 0; k < CHUNK / 16; ++k) matrix.template multiply<ASYNC>(d, x[k], first_row + 16 * k, add || k);
}

// Take the state through a chunk, and give its row's outputs.
DEVICE void advance(StateRow& state, Chunk& chunk, ByToken& y) {
  const int column = threadIdx.x % 4 * 2;

  u32 state_terms[DK / 16][4];
  float recalled[2 * GROUPS][4];  // By the keys, then by the queries.
  stack_terms(state_terms, state);
  begin_products<WGMMA>();
  UNROLL for (int term = 0; term < TERMS; ++term) chunk.vectors[term].multiply_transposed<WGMMA>(recalled, state_terms, term);
  const Words4 values = ldmatrix<true>(&chunk.values[threadIdx.x % CHUNK][threadIdx.x / 32]);
  Float2 factors[GROUPS];
  UNROLL for (int j = 0; j < GROUPS; ++j) factors[j] = *reinterpret_cast<const Float2*>(chunk.factors + 8 * j + column);
  end_products<WGMMA>(recalled);

  ByToken residuals;
  UNROLL for (int j = 0; j < GROUPS; ++j) {
    UNROLL for (int i = 0; i < 2; ++i) {
      residuals[j][i] = from_bits<V>(values.at[j] >> 16 * i) - factors[j].at[i] * add_terms(recalled[j], i);
    }
  }
  u32 terms[CHUNK / 16][4];
  float weighted[4 * GROUPS][4];  // Updates and outputs by the weights' hi terms, then by their lo terms.
  const auto weighted_sum = [&](int j, int i) { return add_terms(weighted[j], i) + add_terms(weighted[2 * GROUPS + j], i); };
  stack_terms(terms, residuals);
  multiply<false>(weighted, terms, chunk.weights, 0, false);  // Too small to repay wgmma's latency.

  ByToken updates;
  UNROLL for (int j = 0; j < GROUPS; ++j) {
    UNROLL for (int i = 0; i < 2; ++i) {
      updates[j][i] = weighted_sum(j, i);
      y[j][i] = factors[j].at[i] * add_terms(recalled[GROUPS + j], i) + weighted_sum(GROUPS + j, i);
    }
  }
  float change[DK / 8][4];
  stack_terms(terms, updates);
  begin_products<WGMMA>();
  UNROLL for (int term = 0; term < TERMS; ++term) multiply<WGMMA>(change, terms, chunk.vectors[term], UPDATE_ROWS, term);
  StateRow decays;
  UNROLL for (int j = 0; j < DK / 8; ++j) {
    UNROLL for (int i = 0; i < 2; ++i) decays[j][i] = chunk.decay[PER_CHANNEL ? 8 * j + column + i : 0];
  }
  end_products<WGMMA>(change);
  UNROLL for (int j = 0; j < DK / 8; ++j) {
    UNROLL for (int i = 0; i < 2; ++i) state[j][i] = fmaf(state[j][i], decays[j][i], change[j][2 + i]) + change[j][i];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const Q* q, const K* k, const V* v, const G* g, const BETA* beta, const STATE* state, const bool*,
           const int* integers, Q* y, NEW_STATE* new_state, int tokens, int key_heads, int heads, int dv) {
  if (tokens == 0) tokens = integers[0];
  follow_earlier_kernels();
  Chunk* slots = reinterpret_cast<Chunk*>(shared_bytes());
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // So that the compiler knows that a warp agrees.
  const int head = blockIdx.y;
  const int first_row = blockIdx.x * BLOCK_ROWS;
  const int chunks = ceil_div(tokens, CHUNK);
  const u64 first_token = u64(blockIdx.z) * tokens;
  const u64 first_head = first_token * heads + head;

  if (warp >= CONSUMERS / 32) {
    const int slot = warp - CONSUMERS / 32;
    const u64 first_key = (first_token * key_heads + head / (heads / key_heads)) * DK;
    const V* values = v + first_head * dv + first_row;
    const G* decays = g + first_head * (PER_CHANNEL ? DK : 1);
    const Inputs inputs{q + first_key, k + first_key, values, decays, beta + first_head, tokens, key_heads, heads, dv};
    bool try_quotients = inputs.has_aligned_vectors();
    _Pragma("unroll 1") for (int chunk = slot; chunk < chunks; chunk += SLOTS) {
      if (chunk >= SLOTS) named_barrier_sync(EMPTY + slot, AT_BARRIER);
      prepare(slots[slot], inputs.from(chunk * CHUNK), try_quotients);
      named_barrier_arrive(FULL + slot, AT_BARRIER);
    }
    return;
  }

  const int row = first_row + threadIdx.x / 4;
  const int column = threadIdx.x % 4 * 2;
  const u64 in_state = ((u64(blockIdx.z) * heads + head) * dv + row) * DK + column;
  StateRow own;
  UNROLL for (int j = 0; j < DK / 8; ++j) {
    UNROLL for (int i = 0; i < 2; ++i) own[j][i] = state[in_state + 8 * j + i];
  }

  const int pitch = heads * dv;
  y += first_head * dv + row + column * pitch;
  _Pragma("unroll 1") for (int chunk = 0; chunk < chunks; ++chunk) {
    const int slot = u32(chunk) % SLOTS;
    ByToken outputs;
    named_barrier_sync(FULL + slot, AT_BARRIER);
    advance(own, slots[slot], outputs);
    if (chunk + SLOTS < chunks) named_barrier_arrive(EMPTY + slot, AT_BARRIER);
    UNROLL for (int j = 0; j < GROUPS; ++j) {
      UNROLL for (int i = 0; i < 2; ++i) {
        if (chunk * CHUNK + column + 8 * j + i < tokens) y[(8 * j + i) * pitch] = outputs[j][i];
      }
    }
    y += CHUNK * pitch;
  }

  UNROLL for (int j = 0; j < DK / 8; ++j) {
    *reinterpret_cast<Vector<NEW_STATE, 2>*>(new_state + in_state + 8 * j) = {own[j][0], own[j][1]};
  }
}
