// One warp prepares one chunk. See chunk.cuh for the algebra.
#include "delta/chunk.cuh"

// One head's inputs from some token on. The pitches are from one token to the next, in heads.
struct Inputs {
  const Q* q;
  const K* k;
  const V* v;
  const G* g;
  const BETA* beta;
  int tokens, key_pitch, pitch, dv;

  DEVICE Inputs from(int token) const {
    const u64 keys = u64(token) * key_pitch * DK;
    const u64 heads = u64(token) * pitch;
    const G* decays = g + heads * (PER_CHANNEL ? DK : 1);
    return {q + keys, k + keys, v + heads * dv, decays, beta + heads, tokens - token, key_pitch, pitch, dv};
  }
};

template <class T, int N> DEVICE Vector<T, N> load_vector(const T* from, bool aligned) {
  if (aligned) return *reinterpret_cast<const Vector<T, N>*>(from);
  Vector<T, N> vector;
  UNROLL for (int i = 0; i < N; ++i) vector.at[i] = from[i];
  return vector;
}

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
  const int row = threadIdx.x % 32 / 4;
  const int column = threadIdx.x % 4 * 2;
  auto& vectors = chunk.vectors[0];
  vectors.request<32, CHUNK>(reinterpret_cast<const bf16*>(in.k), in.key_pitch * DK, in.tokens, KEY_ROWS);
  vectors.request<32, CHUNK>(reinterpret_cast<const bf16*>(in.q), in.key_pitch * DK, in.tokens, QUERY_ROWS);
  cp_async_wait_all();
  __syncwarp();

  float keys[2][4] = {};
  float queries[2][4] = {};
  UNROLL for (int step = 0; step < DK / 16; ++step) {
    u32 k[4], q[4];
    vectors.load_fragment(k, KEY_ROWS, step);
    vectors.load_fragment(q, QUERY_ROWS, step);
    UNROLL for (int j = 0; j < 2; ++j) {
      mma<bf16>(keys[j], k, k[j], k[j + 2]);
      mma<bf16>(queries[j], q, k[j], k[j + 2]);
    }
  }
  UNROLL for (int j = 0; j < 2; ++j) {
    UNROLL for (int i = 0; i < 4; ++i) {
      chunk.dots.keys[row + i / 2 * 8][8 * j + column + i % 2] = keys[j][i];
      chunk.dots.queries[row + i / 2 * 8][8 * j + column + i % 2] = queries[j][i];
    }
  }
}

// Four channels of one token, multiplied by their decays and split.
struct Decayed {
  HiLo pairs[2];

  DEVICE Decayed(const float (&x)[4], const float (&decay)[4]) {
    UNROLL for (int i = 0; i < 2; ++i) pairs[i] = HiLo(x[2 * i] * decay[2 * i], x[2 * i + 1] * decay[2 * i + 1]);
  }

  DEVICE void store(Chunk& chunk, int row, int channel) const {
    UNROLL for (int term = 0; term < TERMS; ++term) {
      auto* halves = reinterpret_cast<Vector<u32, 2>*>(&chunk.vectors[term].unit(row, channel / 8));
      halves[channel / 4 % 2] = {term ? pairs[0].lo : pairs[0].hi, term ? pairs[1].lo : pairs[1].hi};
    }
  }
};

// Add the dot products of 8 tokens' keys (to d[0] and d[1]) and queries (to d[2] and d[3]) with 8 earlier keys.
DEVICE void add_dots(float (&d)[4], const Decayed& k, const Decayed& q, const Decayed& earlier) {
  const u32 hi[4] = {k.pairs[0].hi, q.pairs[0].hi, k.pairs[1].hi, q.pairs[1].hi};
  const u32 lo[4] = {k.pairs[0].lo, q.pairs[0].lo, k.pairs[1].lo, q.pairs[1].lo};
  mma<bf16>(d, lo, earlier.pairs[0].hi, earlier.pairs[1].hi);
  mma<bf16>(d, hi, earlier.pairs[0].lo, earlier.pairs[1].lo);
  mma<bf16>(d, hi, earlier.pairs[0].hi, earlier.pairs[1].hi);
}

// For a per-channel decay: store the decayed q and k, and take their dot products.
//
// D(t, s) must be one factor for t times one for s, and a quotient would overflow. So runs of 1, 2, 4 and 8 tokens are
// joined in pairs, and the dot products across each joint take both decays to that joint. No factor exceeds 1.
// A lane has four channels in 16 of the tokens `row` and `row + 8`.
DEVICE void decay_vectors(Chunk& chunk, const Inputs& in) {
  constexpr int LEVELS = 3;  // Of joints within 8 tokens.
  const int row = threadIdx.x % 32 / 4;
  const int own_channel = threadIdx.x % 4 * 4;
  const bool aligned = is_aligned(in.q, 16) && is_aligned(in.k, 16) && is_aligned(in.g, 16);

  Vector<Q, 4> next_q[2];
  Vector<K, 4> next_k[2];
  Vector<G, 4> next_g[2];
  const auto fetch = [&](int channel) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int token = math::min(row + 8 * half, in.tokens - 1);
      next_q[half] = load_vector<Q, 4>(in.q + (token * in.key_pitch * DK + channel), aligned);
      next_k[half] = load_vector<K, 4>(in.k + (token * in.key_pitch * DK + channel), aligned);
      next_g[half] = load_vector<G, 4>(in.g + (token * in.pitch * DK + channel), aligned);
    }
  };
  fetch(own_channel);

  float within[2][LEVELS][4] = {};
  float across[4] = {};
  float diagonal[2] = {};
  _Pragma("unroll 1") for (int channel = own_channel; channel < DK; channel += 16) {
    // The decay of a token's run: up to and with the token, after it, and whole.
    float q[2][4], k[2][4], before[2][4], after[2][4], whole[2][4];
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int i = 0; i < 4; ++i) {
        q[half][i] = next_q[half].at[i];
        k[half][i] = next_k[half].at[i];
        whole[half][i] = row + 8 * half < in.tokens ? float(next_g[half].at[i]) : 1.0f;
        before[half][i] = whole[half][i];
        after[half][i] = 1;
        diagonal[half] += q[half][i] * k[half][i];
      }
    }
    if (channel - own_channel + 16 < DK) fetch(channel + 16);

    UNROLL for (int level = 0; level < LEVELS; ++level) {
      const bool is_later = row >> level & 1;
      UNROLL for (int half = 0; half < 2; ++half) {
        float to_joint[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          to_joint[i] = is_later ? before[half][i] : after[half][i];
          const float other_run = __shfl_xor_sync(ALL_LANES, whole[half][i], 4 << level);
          if (is_later) before[half][i] *= other_run;
          if (!is_later) after[half][i] *= other_run;
          whole[half][i] *= other_run;
        }
        const Decayed keys(k[half], to_joint);
        add_dots(within[half][level], keys, Decayed(q[half], to_joint), keys);
      }
    }
    add_dots(across, Decayed(k[1], before[1]), Decayed(q[1], before[1]), Decayed(k[0], after[0]));

    Float4 total;
    UNROLL for (int i = 0; i < 4; ++i) {
      before[1][i] *= whole[0][i];
      after[0][i] *= whole[1][i];
      total.at[i] = whole[0][i] * whole[1][i];
    }
    if (row == 0) *reinterpret_cast<Float4*>(chunk.decay + channel) = total;
    UNROLL for (int half = 0; half < 2; ++half) {
      Decayed(k[half], before[half]).store(chunk, KEY_ROWS + row + 8 * half, channel);
      Decayed(q[half], before[half]).store(chunk, QUERY_ROWS + row + 8 * half, channel);
      Decayed(k[half], after[half]).store(chunk, UPDATE_ROWS + row + 8 * half, channel);
    }
  }

  UNROLL for (int half = 0; half < 2; ++half) diagonal[half] = warp_reduce<4>(diagonal[half], Sum{});
  UNROLL for (int i = 0; i < 2; ++i) {
    const int column = threadIdx.x % 4 * 2 + i;
    chunk.dots.keys[8 + row][column] = across[i];
    chunk.dots.queries[8 + row][column] = across[2 + i];
    UNROLL for (int half = 0; half < 2; ++half) {
      float key = 0;
      float query = diagonal[half];
      UNROLL for (int level = 0; level < LEVELS; ++level) {
        if ((row ^ column) >> level != 1) continue;  // Two tokens meet at their highest differing bit.
        key = within[half][level][i];
        query = within[half][level][2 + i];
      }
      chunk.dots.keys[8 * half + row][8 * half + column] = key;
      chunk.dots.queries[8 * half + row][8 * half + column] = query;
    }
  }
}

// Replace the dot products by the weights. Lanes s and 16 + s both follow the residual of token s, by forward
// substitution. A scalar decay multiplies every path from s to t alike, so it is applied afterwards.
DEVICE void solve(Chunk& chunk) {
  const int s = threadIdx.x % CHUNK;
  const bool stores_outputs = threadIdx.x & CHUNK;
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
  if constexpr (!PER_CHANNEL) chunk.decay[s] = from_start;
  __syncwarp();

  // The new state takes u_t times D(15, t), and D(15, t) D(t, s) is the same for every t.
  const auto weight = [&](int t) { return stores_outputs ? outputs[t] : updates[t] * from_s; };
  UNROLL for (int half = 0; half < 2; ++half) {
    Words4 hi, lo;
    UNROLL for (int i = 0; i < 4; ++i) {
      const HiLo pair(weight(8 * half + 2 * i), weight(8 * half + 2 * i + 1));
      hi.at[i] = pair.hi;
      lo.at[i] = pair.lo;
    }
    chunk.weights.unit(s, 2 * stores_outputs + half) = hi;
    chunk.weights.unit(s, 4 + 2 * stores_outputs + half) = lo;
  }
}

// Tokens past the last neither decay nor write.
DEVICE void prepare(Chunk& chunk, const Inputs& in) {
  const int token = threadIdx.x % CHUNK;
  const bool exists = token < in.tokens;
  const BETA beta = in.beta[exists ? token * in.pitch : 0];
  const G g = in.g[exists && !PER_CHANNEL ? token * in.pitch : 0];
  request_values(chunk, in);
  if constexpr (PER_CHANNEL) {
    decay_vectors(chunk, in);
  } else {
    copy_vectors(chunk, in);
  }
  chunk.beta[token] = exists ? float(beta) : 0.0f;
  chunk.g[token] = exists ? float(g) : 1.0f;
  __syncwarp();
  solve(chunk);
  cp_async_wait_all();  // Its fence also shows the stores above to wgmma.
}
