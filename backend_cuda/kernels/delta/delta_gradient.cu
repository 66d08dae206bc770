// The gradient of gated_delta.cu. A block takes ROWS rows of one head's state through the sequence and back.
//
// Going back needs each token's state. The first pass keeps one in every `span`, and each span is then run again and
// kept whole, so `kept` holds about 2 sqrt(tokens) states. Sums over rows are left for the caller to finish: dq, dk and
// a per-channel dg have a term for each block, and dbeta and a plain dg have one for each row.
// Parameters: those of gated_delta.cu; THREADS; EACH, the rows per thread.
#include "delta/delta_rule.cuh"

using Rows = DeltaRows<DK, EACH>;
constexpr int OWN = Rows::OWN, LANES = Rows::LANES, ROWS = THREADS / LANES * EACH, BY_KEY = 2 + PER_CHANNEL;

struct Token {
  float q[OWN], k[OWN], decay[OWN], v[EACH], dy[EACH], beta;
  bool live;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const Q* __restrict__ q, const K* __restrict__ k, const V* __restrict__ v, const G* __restrict__ g,
           const BETA* __restrict__ beta, const STATE* __restrict__ state, const bool* __restrict__ mask,
           const Q* __restrict__ dy, const NEW_STATE* __restrict__ d_new_state, float* dq, float* dk, V* dv, float* dg,
           float* dbeta, STATE* d_state, Vector<float, 4>* kept, int tokens, int key_heads, int heads, int values,
           int span) {
  __shared__ float terms[BY_KEY][THREADS / 32][Rows::PADDED];
  const int head = blockIdx.y, key_head = head / (heads / key_heads), spans = ceil_div(tokens, span);
  const int row = blockIdx.x * ROWS + threadIdx.x / LANES * EACH;
  const u64 start = u64(blockIdx.z) * tokens, sequence = u64(blockIdx.z) * heads + head;
  kept += (sequence * gridDim.x + blockIdx.x) * (spans + span) * (EACH * OWN / 4 * THREADS) + threadIdx.x;

  // A masked token reads as one that neither decays, writes nor is read. Rows and keys past the last read as zero.
  const auto read = [&](int t) {
    Token token;
    const u64 at = (start + t) * heads + head, keys = ((start + t) * key_heads + key_head) * DK;
    token.live = !MASKED || mask[start + t];
    UNROLL for (int i = 0; i < OWN; ++i) {
      const int key = Rows::key(i);
      const bool inside = token.live && (DK == Rows::PADDED || key < DK);
      token.q[i] = inside ? float(q[keys + key]) : 0.0f;
      token.k[i] = inside ? float(k[keys + key]) : 0.0f;
      token.decay[i] = inside ? float(g[PER_CHANNEL ? at * DK + key : at]) : 1.0f;
    }
    UNROLL for (int r = 0; r < EACH; ++r) {
      const bool inside = token.live && row + r < values;
      token.v[r] = inside ? float(v[at * values + row + r]) : 0.0f;
      token.dy[r] = inside ? float(dy[at * values + row + r]) : 0.0f;
    }
    token.beta = token.live ? float(beta[at]) : 0.0f;
    return token;
  };
  const auto each_element = [&](auto body) {
    UNROLL for (int i = 0; i < EACH * OWN; ++i) {
      const int r = i / OWN, key = Rows::key(i % OWN);
      if (key < DK && row + r < values) body(r, i % OWN, (sequence * values + row + r) * DK + key);
    }
  };

  Rows rows = {};
  float d[EACH][OWN] = {};  // The gradient of the state.
  const auto keep = [&](u64 slot) {
    UNROLL for (int i = 0; i < EACH * OWN; i += 4) {
      const float* four = &rows.state[i / OWN][i % OWN];
      kept[(slot * EACH * OWN + i) / 4 * THREADS] = {four[0], four[1], four[2], four[3]};
    }
  };
  const auto restore = [&](u64 slot) {
    UNROLL for (int i = 0; i < EACH * OWN; i += 4) {
      const auto four = kept[(slot * EACH * OWN + i) / 4 * THREADS];
      UNROLL for (int j = 0; j < 4; ++j) rows.state[i / OWN][i % OWN + j] = four.at[j];
    }
  };
  const auto advance = [&](int t) {
    const Token token = read(t);
    float unused[EACH];
    rows.step(token.q, token.k, token.decay, token.v, token.beta, unused);
  };

  // With `rows` as it was before token t, take `d` from after the token to before it.
  const auto retreat = [&](int t) {
    const Token token = read(t);
    const u64 at = (start + t) * heads + head;
    float by_key[3][OWN] = {};  // dq, dk and dg
    UNROLL for (int r = 0; r < EACH; ++r) {
      float recalled = 0, d_change = 0, d_decay = 0;
      UNROLL for (int i = 0; i < OWN; ++i) {
        d[r][i] += token.dy[r] * token.q[i];
        recalled += rows.state[r][i] * token.decay[i] * token.k[i];
        d_change += d[r][i] * token.k[i];
      }
      d_change = warp_reduce<LANES>(d_change, Sum{});
      const float error = token.v[r] - warp_reduce<LANES>(recalled, Sum{});
      const float change = error * token.beta, d_error = d_change * token.beta;
      UNROLL for (int i = 0; i < OWN; ++i) {
        const float decayed = rows.state[r][i] * token.decay[i], d_decayed = d[r][i] - d_error * token.k[i];
        by_key[0][i] += token.dy[r] * (decayed + change * token.k[i]);
        by_key[1][i] += change * d[r][i] - d_error * decayed;
        (PER_CHANNEL ? by_key[2][i] : d_decay) += token.live ? d_decayed * rows.state[r][i] : 0.0f;
        d[r][i] = d_decayed * token.decay[i];
      }
      if constexpr (!PER_CHANNEL) d_decay = warp_reduce<LANES>(d_decay, Sum{});
      if (threadIdx.x % LANES == 0 && row + r < values) {
        dv[at * values + row + r] = d_error;
        dbeta[at * values + row + r] = d_change * error;
        if constexpr (!PER_CHANNEL) dg[at * values + row + r] = d_decay;
      }
    }
    __syncthreads();
    UNROLL for (int i = 0; i < BY_KEY * OWN; ++i) {
      const float own = by_key[i / OWN][i % OWN], both = own + __shfl_xor_sync(ALL_LANES, own, LANES);
      if (threadIdx.x % 32 < LANES) terms[i / OWN][threadIdx.x / 32][Rows::key(i % OWN)] = both;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < BY_KEY * DK; i += THREADS) {
      float sum = 0;
      UNROLL for (int warp = 0; warp < THREADS / 32; ++warp) sum += terms[i / DK][warp][i % DK];
      (i < DK ? dq : i < 2 * DK ? dk : dg)[(at * gridDim.x + blockIdx.x) * DK + i % DK] = sum;
    }
  };

  each_element([&](int r, int i, u64 at) { rows.state[r][i] = state[at]; });
  _Pragma("unroll 1") for (int t = 0; t < tokens; ++t) {
    if (t % span == 0) keep(t / span);
    advance(t);
  }
  each_element([&](int r, int i, u64 at) { d[r][i] = d_new_state[at]; });
  _Pragma("unroll 1") for (int from = (spans - 1) * span; from >= 0; from -= span) {
    const int count = math::min(span, tokens - from);
    restore(from / span);
    _Pragma("unroll 1") for (int i = 0; i < count; ++i) keep(spans + i), advance(from + i);
    _Pragma("unroll 1") for (int i = count - 1; i >= 0; --i) restore(spans + i), retreat(from + i);
  }
  each_element([&](int r, int i, u64 at) { d_state[at] = d[r][i]; });
}
