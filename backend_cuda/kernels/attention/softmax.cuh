// The online softmax of a warp's 16 rows. In each array of fragments a lane has two rows, at [...][2 r] and
// [...][2 r + 1], and four lanes share each row.
#include "attention/work.cuh"
#include "reduce.cuh"

constexpr float LOWEST = -3.4028235e38f, LOG2_E = 1.442695041f;

using Scores = float[KEYS / 8][4];
using Weights = u32[KEYS / 16][4];
using Outputs = float[PADDED_DV / 8][4];

// Four lanes exchange words, so that word j of lane i becomes word i of lane j.
DEVICE void transpose_in_quad(Words4& words) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 received = __shfl_xor_sync(ALL_LANES, upper ? words.at[i] : words.at[i + bit], bit);
      words.at[i] = upper ? received : words.at[i];
      words.at[i + bit] = upper ? words.at[i + bit] : received;
    }
  }
}

struct Softmax {
  // Maxima are kept times log2(e), unless there is a mask, whose lowest value would overflow.
  static constexpr float UNIT = MASKED ? 1 : LOG2_E;

  const Work& work;
  float maxima[2], totals[2], rescales[2];

  DEVICE Softmax(const Work& work) : work(work) {
    const bool has_sink = SINKS && work.split == 0;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float sink = has_sink ? work.p.sinks[work.head(row(r))] * UNIT : LOWEST;
      maxima[r] = fmaxf(sink, LOWEST);
      totals[r] = has_sink && column() == 0 ? weight(sink - maxima[r]) : 0;
    }
  }

  // Turn a step's scores into weights. The outputs so far are then to be rescaled.
  DEVICE void weigh(Scores& scores, int step) {
    const Problem& p = work.p;
    const int first = work.key(step);
    const bool all_seen = first >= p.first_key(work.last_token) && first + KEYS <= p.end_key(work.first_token);
    if (MASKED || !all_seen) apply_mask(scores, first + column());

    const float scale = MASKED ? 1 : p.scale * UNIT;
    UNROLL for (int r = 0; r < 2; ++r) {
      float tops[2] = {scores[0][2 * r], scores[0][2 * r + 1]};
      UNROLL for (int i = 2; i < KEYS / 4; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2][2 * r + i % 2]);
      const float top = warp_reduce<4>(fmaxf(tops[0], tops[1]), [](float a, float b) { return fmaxf(a, b); });
      const float maximum = fmaxf(maxima[r], top * scale);
      rescales[r] = weight(maxima[r] - maximum);
      maxima[r] = maximum;
      totals[r] *= rescales[r];
    }
    UNROLL for (int i = 0; i < KEYS / 2; ++i) {
      const int r = i % 4 / 2;
      float& score = scores[i / 4][i % 4];
      score = weight(fmaf(score, scale, -maxima[r]));
      totals[r] += score;
    }
  }

  DEVICE void rescale(Outputs& outputs) const {
    UNROLL for (int i = 0; i < PADDED_DV / 2; ++i) outputs[i / 4][i % 4] *= rescales[i % 4 / 2];
  }

  template <class T = H> static DEVICE void round(Weights& weights, const Scores& scores) {
    UNROLL for (int j = 0; j < KEYS / 8; ++j) {
      UNROLL for (int r = 0; r < 2; ++r) weights[j / 2][j % 2 * 2 + r] = round_pair<T>(scores[j][2 * r], scores[j][2 * r + 1]);
    }
  }

  template <class T = H> DEVICE void store(const Outputs& outputs) const {
    const Problem& p = work.p;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float total = warp_reduce<4>(totals[r], Sum{});
      const float inverse = total == 0 ? 0 : __fdividef(1, total);  // A row may see none of a split's keys.
      const auto output = [&](int j, int i) { return outputs[math::min(j, DV / 8 - 1)][2 * r + i] * inverse; };
      const auto store_floats = [&](float* to) {
        UNROLL for (int j = 0; j < DV / 8; ++j) {
          *reinterpret_cast<Vector<float, 2>*>(to + 8 * j + column()) = {output(j, 0), output(j, 1)};
        }
      };
      const bool exists = row(r) < work.rows;
      const u64 index = work.output_index(row(r));
      if (p.writes_partials) {
        float* to = static_cast<float*>(p.out) + (u64(work.split) * p.max_rows * HEADS + index) * PARTIAL_PITCH;
        if (exists) store_floats(to);
        if (exists && column() == 0) to[DV] = maxima[r] + log2f(total);
      } else if constexpr (same<T, float>) {
        if (exists) store_floats(static_cast<float*>(p.out) + index * DV);
      } else {
        const int unit = threadIdx.x % 4;
        Words4* to = reinterpret_cast<Words4*>(static_cast<T*>(p.out) + index * DV) + unit;
        UNROLL for (int j = 0; j < DV / 8; j += 4) {
          Words4 words;
          UNROLL for (int i = 0; i < 4; ++i) words.at[i] = round_pair<T>(output(j + i, 0), output(j + i, 1));
          transpose_in_quad(words);
          if (exists && (j + 4 <= DV / 8 || j + unit < DV / 8)) to[j] = words;
        }
      }
    }
  }

  // This lane's rows in the block's tile, and the first of its two columns in each eight.
  static DEVICE int row(int r) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r; }
  static DEVICE int column() { return threadIdx.x % 4 * 2; }

 private:
  static DEVICE float weight(float score) { return fast_exp2(score * (LOG2_E / UNIT)); }

  // `first` is the key of this lane's first score.
  DEVICE void apply_mask(Scores& scores, int first) const {
    const Problem& p = work.p;
    int begins[2], ends[2];
    const MASK* masks[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const int token = math::min(work.token(row(r)), work.last_token);
      begins[r] = p.first_key(token) - first;
      ends[r] = p.end_key(token) - first;
      masks[r] = work.mask(row(r), token) + first;
    }
    UNROLL for (int i = 0; i < KEYS / 4; ++i) {
      const int key = i / 2 * 8 + i % 2;
      MASK value;
      UNROLL for (int r = 0; r < 2; ++r) {
        float& score = scores[i / 2][2 * r + i % 2];
        if constexpr (MASKED) {  // As in MLX, a query that the mask shows nothing takes the mean of the values.
          if (!KEY_MASK || r == 0) value = key < p.keys - first ? masks[r][key] : MASK{};
          score *= p.scale;
          if constexpr (same<MASK, bool>) {
            score = value ? score : LOWEST;
          } else {
            score += value;
          }
        }
        if (key >= ends[r] || (WINDOWED && key < begins[r])) score = negative_infinity();
      }
    }
  }
};
