// The gated delta rule over a sequence. A block keeps 16 rows of one head's state in registers, and stages SPAN
// tokens at a time in shared memory while the next SPAN load.
//
// Parameters: the types Q, K, V, G, BETA, STATE and NEW_STATE; DK; PER_CHANNEL decay; MASKED.
#include "delta/delta_rule.cuh"

constexpr int THREADS = 128, ROWS = 16, EACH = 2;
using Row = DeltaRows<DK, EACH>;
constexpr int SPAN = DK <= 128 ? 8 : DK <= 256 ? 4 : 2, LOADS = SPAN * Row::PADDED / THREADS;

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const Q* __restrict__ q, const K* __restrict__ k, const V* __restrict__ v, const G* __restrict__ g,
           const BETA* __restrict__ beta, const STATE* __restrict__ state, const bool* __restrict__ mask,
           const int* integers, Q* __restrict__ y, NEW_STATE* __restrict__ new_state, int tokens, int key_heads, int heads,
           int dv) {
  if (tokens == 0) tokens = integers[0];
  follow_earlier_kernels();
  __shared__ Vector<float, 4> vectors[2][2 + PER_CHANNEL][SPAN][Row::PADDED / 4];  // q, k, and perhaps g
  __shared__ Vector<float, 4> scalars[2][SPAN][ROWS];                              // v, beta, g, mask
  const int head = blockIdx.y, key_head = head / (heads / key_heads), own = threadIdx.x / Row::LANES * EACH;
  const int first_row = blockIdx.x * ROWS;
  const u64 start = u64(blockIdx.z) * tokens, state_row = (u64(blockIdx.z) * heads + head) * dv + first_row + own;

  Q next_q[LOADS];
  K next_k[LOADS];
  G next_decays[LOADS], next_decay;
  V next_v;
  BETA next_beta;
  bool next_mask = true;
  const auto fetch = [&](int from) {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const int at = i * THREADS + threadIdx.x, key = math::min(at % Row::PADDED, DK - 1);
      const u64 token = start + math::min(from + at / Row::PADDED, tokens - 1);
      next_q[i] = q[(token * key_heads + key_head) * DK + key];
      next_k[i] = k[(token * key_heads + key_head) * DK + key];
      if constexpr (PER_CHANNEL) next_decays[i] = g[(token * heads + head) * DK + key];
    }
    const u64 token = start + math::min(from + int(threadIdx.x / ROWS), tokens - 1);
    next_v = v[(token * heads + head) * dv + math::min(first_row + int(threadIdx.x % ROWS), dv - 1)];
    next_beta = beta[token * heads + head];
    next_decay = PER_CHANNEL ? G{} : g[token * heads + head];
    if constexpr (MASKED) next_mask = mask[token];
  };
  fetch(0);

  Row rows;
  UNROLL for (int i = 0; i < EACH * Row::OWN; ++i) {
    const int r = i / Row::OWN, key = Row::key(i % Row::OWN);
    rows.state[r][i % Row::OWN] = key < DK && first_row + own + r < dv ? float(state[(state_row + r) * DK + key]) : 0.0f;
  }

  for (int from = 0, side = 0; from < tokens; from += SPAN, side ^= 1) {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const int at = i * THREADS + threadIdx.x, token = at / Row::PADDED, key = at % Row::PADDED;
      vectors[side][0][token][key / 4].at[key % 4] = key < DK ? float(next_q[i]) : 0.0f;
      vectors[side][1][token][key / 4].at[key % 4] = key < DK ? float(next_k[i]) : 0.0f;
      if constexpr (PER_CHANNEL) vectors[side][1 + PER_CHANNEL][token][key / 4].at[key % 4] = next_decays[i];
    }
    if (threadIdx.x < SPAN * ROWS) {
      scalars[side][threadIdx.x / ROWS][threadIdx.x % ROWS] = {next_v, next_beta, next_decay, float(next_mask)};
    }
    __syncthreads();
    if (from + SPAN < tokens) fetch(from + SPAN);

    // The outputs are summed after the span, which keeps that work out of the recurrence.
    float outputs[Row::LANES] = {};
    const auto advance = [&](int t) {
      float values[3][Row::OWN], own_v[EACH];
      UNROLL for (int i = 0; i < (2 + PER_CHANNEL) * Row::OWN; i += 4) {
        const auto four = vectors[side][i / Row::OWN][t][Row::key(i % Row::OWN) / 4];
        UNROLL for (int j = 0; j < 4; ++j) values[i / Row::OWN][i % Row::OWN + j] = four.at[j];
      }
      const auto head_scalars = scalars[side][t][own];
      UNROLL for (int r = 0; r < EACH; ++r) own_v[r] = scalars[side][t][own + r].at[0];
      UNROLL for (int i = 0; i < (PER_CHANNEL ? 0 : Row::OWN); ++i) values[2][i] = head_scalars.at[2];
      rows.step(values[0], values[1], values[2], own_v, head_scalars.at[1], outputs + EACH * t);
    };
    if (!MASKED && from + SPAN <= tokens) {
      UNROLL for (int t = 0; t < SPAN; ++t) advance(t);
    } else {
      UNROLL for (int t = 0; t < SPAN; ++t) {
        if (from + t < tokens && scalars[side][t][0].at[3]) advance(t);
      }
    }
    const float output = sum_and_scatter(outputs);
    const int t = threadIdx.x % Row::LANES / EACH, row = first_row + own + threadIdx.x % EACH;
    if (t < math::min(SPAN, tokens - from) && row < dv) y[((start + from + t) * heads + head) * dv + row] = output;
  }

  UNROLL for (int i = 0; i < EACH * Row::OWN; ++i) {
    const int r = i / Row::OWN, key = Row::key(i % Row::OWN);
    if (key < DK && first_row + own + r < dv) new_state[(state_row + r) * DK + key] = rows.state[r][i % Row::OWN];
  }
}
