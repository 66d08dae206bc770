// A chunk's decayed q and k, and their dot products, for a decay that differs by channel. The chunk has 16 tokens.
//
// To reach the tensor cores, D(t, s) must be a factor for t times a factor for s. There are two ways to that.
// In both, a lane takes two tokens, and four channels in every 16.
#include "delta/chunk.cuh"

// Four channels of one token. Past the last token there is no decay, and q and k are any finite values.
struct Channels {
  Vector<Q, 4> queries;
  Vector<K, 4> keys;
  Vector<G, 4> decays;

  DEVICE void load(const Inputs& in, int token, int channel, bool aligned) {
    token = math::min(token, in.tokens - 1);
    queries = load_vector<Q, 4>(in.q + u32(token * in.key_pitch * DK + channel), aligned);
    keys = load_vector<K, 4>(in.k + u32(token * in.key_pitch * DK + channel), aligned);
    decays = load_vector<G, 4>(in.g + u32(token * in.pitch * DK + channel), aligned);
  }

  DEVICE void unpack(bool exists, float (&q)[4], float (&k)[4], float (&g)[4]) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      q[i] = queries.at[i];
      k[i] = keys.at[i];
      g[i] = exists ? float(decays.at[i]) : 1.0f;
    }
  }
};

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

// The fast way, for aligned inputs: D(t, s) = D(t, -1) / D(s, -1).
// Returns false, with the chunk unfit for use, if a divisor was too small.
DEVICE bool decay_by_quotients(Chunk& chunk, const Inputs& in) {
  // Decays start from LIFT, so that the lo terms of decayed vectors do not underflow. Ling's least is e^-80.
  constexpr float LIFT = 0x1p60f, SMALLEST = 0x1p-120f;
  constexpr int AHEAD = 2;  // Loads run this many steps ahead.
  const int lane = threadIdx.x % 32;
  const int first_token = lane / 4 * 2;
  const int own_channel = lane % 4 * 4;

  Channels loaded[AHEAD][2];
  UNROLL for (int step = 0; step < AHEAD; ++step) {
    UNROLL for (int t = 0; t < 2; ++t) loaded[step][t].load(in, first_token + t, 16 * step + own_channel, true);
  }

  float dots[2][2][4] = {};  // By whether the later token is odd, and then the earlier one.
  float smallest = 1;
  _Pragma("unroll 1") for (int first = 0; first < DK; first += 16 * AHEAD) {
    UNROLL for (int step = 0; step < AHEAD; ++step) {
      const int channel = first + 16 * step + own_channel;
      float q[2][4], k[2][4], g[2][4];
      UNROLL for (int t = 0; t < 2; ++t) {
        loaded[step][t].unpack(first_token + t < in.tokens, q[t], k[t], g[t]);
      }

      float from_start[2][4], inverse[2][4], to_end[2][4];
      Float4 whole;
      UNROLL for (int i = 0; i < 4; ++i) {
        float run = g[0][i] * g[1][i];  // The decay of 2 tokens, then 4, 8 and 16.
        float before = LIFT;
        UNROLL for (int distance = 4; distance < 32; distance *= 2) {
          const float other = __shfl_xor_sync(ALL_LANES, run, distance);
          if (lane & distance) before *= other;
          run *= other;
        }
        from_start[0][i] = before * g[0][i];
        from_start[1][i] = from_start[0][i] * g[1][i];
        inverse[1][i] = __fdividef(1, from_start[1][i]);
        inverse[0][i] = inverse[1][i] * g[1][i];
        UNROLL for (int t = 0; t < 2; ++t) to_end[t][i] = run * LIFT * inverse[t][i];
        whole.at[i] = run;
        smallest = fminf(smallest, run);
      }
      if (lane < 4) *reinterpret_cast<Float4*>(chunk.decay + channel) = whole;

      const Decayed earlier[2] = {{k[0], inverse[0]}, {k[1], inverse[1]}};
      UNROLL for (int t = 0; t < 2; ++t) {
        const Decayed keys(k[t], from_start[t]);
        const Decayed queries(q[t], from_start[t]);
        UNROLL for (int s = 0; s < 2; ++s) add_dots(dots[t][s], keys, queries, earlier[s]);
        keys.store(chunk, KEY_ROWS + first_token + t, channel);
        queries.store(chunk, QUERY_ROWS + first_token + t, channel);
        Decayed(k[t], to_end[t]).store(chunk, UPDATE_ROWS + first_token + t, channel);
        if (first + 16 * AHEAD < DK) loaded[step][t].load(in, first_token + t, channel + 16 * AHEAD, true);
      }
    }
  }

  UNROLL for (int t = 0; t < 2; ++t) {
    UNROLL for (int i = 0; i < 4; ++i) {
      chunk.dots.keys[first_token + t][lane % 4 * 4 + i] = dots[t][i % 2][i / 2];
      chunk.dots.queries[first_token + t][lane % 4 * 4 + i] = dots[t][i % 2][2 + i / 2];
    }
  }
  chunk.factors[lane % CHUNK] = 1 / LIFT;
  return !warp_max(smallest < SMALLEST);
}

// The way for any decay, even zero. Runs of 1, 2, 4 and 8 tokens are joined in pairs, and the dot products across each
// joint take the decays from either side to that joint. No factor exceeds 1.
DEVICE void decay_by_joints(Chunk& chunk, const Inputs& in) {
  constexpr int LEVELS = 3;  // Of joints within 8 tokens.
  const int row = threadIdx.x % 32 / 4;
  const int own_channel = threadIdx.x % 4 * 4;

  Channels loaded[2];
  UNROLL for (int half = 0; half < 2; ++half) loaded[half].load(in, row + 8 * half, own_channel, in.has_aligned_vectors());

  float within[2][LEVELS][4] = {};
  float across[4] = {};
  float diagonal[2] = {};
  _Pragma("unroll 1") for (int first = 0; first < DK; first += 16) {
    const int channel = first + own_channel;
    float q[2][4], k[2][4];
    float before[2][4], after[2][4], whole[2][4];  // The decay of a token's run: up to and with it, after it, and whole.
    UNROLL for (int half = 0; half < 2; ++half) {
      loaded[half].unpack(row + 8 * half < in.tokens, q[half], k[half], whole[half]);
      if (first + 16 < DK) loaded[half].load(in, row + 8 * half, channel + 16, in.has_aligned_vectors());
      UNROLL for (int i = 0; i < 4; ++i) {
        before[half][i] = whole[half][i];
        after[half][i] = 1;
        diagonal[half] += q[half][i] * k[half][i];
      }
    }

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
  chunk.factors[threadIdx.x % CHUNK] = 1;
}
