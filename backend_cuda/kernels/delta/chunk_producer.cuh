// One warp prepares one chunk. See chunk.cuh for the algebra.
#include "delta/channel_decay.cuh"

DEVICE void request_values(Chunk& chunk, const Inputs& in) {
  constexpr int UNITS = BLOCK_ROWS / 8;
  UNROLL for (int first = 0; first < CHUNK; first += 32 / UNITS) {
    const int token = first + threadIdx.x % 32 / UNITS;
    const int unit = threadIdx.x % UNITS;
    const V* from = in.v + token * in.pitch * in.dv + 8 * unit;
    Words4* to = &chunk.values[token][unit];
    if (token >= in.tokens || is_aligned(from, 16)) {
      cp_async(to, from, token < in.tokens);
    } else {
      *reinterpret_cast<Vector<V, 8>*>(to) = load_vector<V, 8>(from, false);
    }
  }
}

// For a scalar decay: copy q and k as they are, and take their dot products.
DEVICE void copy_vectors(Chunk& chunk, const Inputs& in) {
  auto& vectors = chunk.vectors[0];
  vectors.request<32, CHUNK>(reinterpret_cast<const bf16*>(in.k), in.key_pitch * DK, in.tokens, KEY_ROWS);
  vectors.request<32, CHUNK>(reinterpret_cast<const bf16*>(in.q), in.key_pitch * DK, in.tokens, QUERY_ROWS);
  cp_async_wait_all();
  __syncwarp();

  float keys[CHUNK / 16][CHUNK / 8][4] = {};
  float queries[CHUNK / 16][CHUNK / 8][4] = {};
  UNROLL for (int step = 0; step < DK / 16; ++step) {
    u32 k[CHUNK / 16][4], q[4];
    UNROLL for (int t = 0; t < CHUNK / 16; ++t) {
      vectors.load_fragment(k[t], KEY_ROWS + 16 * t, step);
      vectors.load_fragment(q, QUERY_ROWS + 16 * t, step);
      UNROLL for (int s = 0; s < 2 * t + 2; ++s) {
        mma<bf16>(keys[t][s], k[t], k[s / 2][s % 2], k[s / 2][s % 2 + 2]);
        mma<bf16>(queries[t][s], q, k[s / 2][s % 2], k[s / 2][s % 2 + 2]);
      }
    }
  }
  UNROLL for (int t = 0; t < CHUNK / 8; ++t) {
    UNROLL for (int s = 0; s <= t; ++s) {
      const int row = 8 * t + threadIdx.x % 32 / 4;
      const int column = 8 * s + threadIdx.x % 4 * 2;
      UNROLL for (int i = 0; i < 2; ++i) {
        chunk.dots.keys[row][column + i] = keys[t / 2][s][t % 2 * 2 + i];
        chunk.dots.queries[row][column + i] = queries[t / 2][s][t % 2 * 2 + i];
      }
    }
  }
}

// Replace the dot products by the weights. Lane s follows the residual of token s, by forward substitution. A scalar
// decay multiplies every path from s to t alike, so it is applied afterwards.
DEVICE void solve(Chunk& chunk) {
  const int s = threadIdx.x % CHUNK;
  float updates[CHUNK], outputs[CHUNK];
  float from_start = 1;  // D(s, -1)
  float from_s = 1;      // D(t, s)
  UNROLL for (int t = 0; t < CHUNK; ++t) {
    float residual = t == s;
    float output = 0;
    UNROLL for (int earlier = 0; earlier < t; ++earlier) {
      residual -= chunk.dots.keys[t][earlier] * updates[earlier];
      output += chunk.dots.queries[t][earlier] * updates[earlier];
    }
    updates[t] = chunk.beta[t] * residual;
    if (!PER_CHANNEL && t <= s) from_start *= chunk.g[t];
    if (!PER_CHANNEL && t > s) from_s *= chunk.g[t];
    outputs[t] = (output + chunk.dots.queries[t][t] * updates[t]) * from_s;
  }
  if constexpr (!PER_CHANNEL) {
    chunk.factors[s] = from_start;
    if (s == CHUNK - 1) chunk.decay[0] = from_start;
  }
  __syncwarp();

  // Where two lanes follow each token, one stores its updates and the other its outputs.
  UNROLL for (int first = 0; first < 2; first += 32 / CHUNK) {
    const int kind = first + threadIdx.x % 32 / CHUNK;
    // The new state takes u_t times D(last, t), and D(last, t) D(t, s) is the same for every t.
    const auto weight = [&](int t) { return kind ? outputs[t] : updates[t] * from_s; };
    UNROLL for (int unit = 0; unit < CHUNK / 8; ++unit) {
      Words4 hi, lo;
      UNROLL for (int i = 0; i < 4; ++i) {
        const HiLo pair(weight(8 * unit + 2 * i), weight(8 * unit + 2 * i + 1));
        hi.at[i] = pair.hi;
        lo.at[i] = pair.lo;
      }
      chunk.weights.unit(s, kind * CHUNK / 8 + unit) = hi;
      chunk.weights.unit(s, (2 + kind) * CHUNK / 8 + unit) = lo;
    }
  }
}

// Tokens past the last neither decay nor write. Once quotients have failed for a head, they are not tried again.
DEVICE void prepare(Chunk& chunk, const Inputs& in, bool& try_quotients) {
  const int token = threadIdx.x % CHUNK;
  const bool exists = token < in.tokens;
  const BETA beta = in.beta[exists ? token * in.pitch : 0];
  const G g = in.g[exists && !PER_CHANNEL ? token * in.pitch : 0];
  request_values(chunk, in);
  if constexpr (PER_CHANNEL) {
    static_assert(!PER_CHANNEL || CHUNK == 16);
    try_quotients = try_quotients && decay_by_quotients(chunk, in);
    __syncwarp();
    if (!try_quotients) decay_by_joints(chunk, in);
  } else {
    copy_vectors(chunk, in);
  }
  chunk.beta[token] = exists ? float(beta) : 0.0f;
  chunk.g[token] = exists ? float(g) : 1.0f;
  __syncwarp();
  solve(chunk);
  cp_async_wait_all();  // Its fence also shows the stores above to wgmma.
}
