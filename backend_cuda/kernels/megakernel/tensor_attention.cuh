// One split of attention on tensor cores, for up to 8 heads of half precision. A warp takes 16 keys at a time.
//
// Lane (g, t) scores head g against keys 2t and 2t + 1 of each eight. Those weights are just the columns that the
// transposed values need, so they never leave the lane. Both products read memory in whole vectors, in whatever order
// along the head that gives.
#include "megakernel/attention.cuh"

// query(head), key(j) and value(j) give rows. If `spare` is given, it stands in for the values of hidden keys, which
// may hold NaN. All heads must then hide the same keys.
template <int HEADS, int DK, int DV, class H, class S, class Q, class K, class V, class B>
DEVICE void accumulate_on_tensor_cores(const S& split, typename S::Shared& shared, float scale, Q query, K key, V value,
                                       B bias, const H* spare) {
  constexpr int WARP_KEYS = 16;
  static_assert(S::KEYS_PER_TURN == WARP_KEYS * WARPS);
  constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;  // For __byte_perm.
  const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, head = math::min(g, HEADS - 1u);
  const auto vectors = [](const H* row) { return reinterpret_cast<const Words4*>(row); };
  const Words4* q = vectors(query(head)) + t;
  float max = S::LOWEST, total = 0, sums[DV / 16][4] = {};

  _Pragma("unroll 1") for (u32 first = split.begin + WARP_KEYS * warp; first < split.end; first += S::KEYS_PER_TURN) {
    // Load the values first, so that they arrive while the scores are made.
    float offsets[4], scores[2][4] = {};
    Words4 values[4][DV / 64];
    const Words4* keys[2];
    UNROLL for (int i = 0; i < 2; ++i) keys[i] = vectors(key(math::min(first + 8 * i + g, split.end - 1))) + t;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 row = first + i / 2 * 8 + 2 * t + i % 2, clamped_row = math::min(row, split.end - 1);
      const float offset = bias(head, clamped_row);
      const Words4* from = vectors(spare && offset == negative_infinity() ? spare : value(clamped_row)) + g;
      offsets[i] = row < split.end ? offset : negative_infinity();
      UNROLL for (int c = 0; c < DV / 64; ++c) values[i][c] = from[8 * c];
    }
    _Pragma("unroll 4") for (int c = 0; c < DK / 32; ++c) {
      const Words4 some_q = q[4 * c];
      UNROLL for (int i = 0; i < 2; ++i) {
        const Words4 some_k = keys[i][4 * c];
        UNROLL for (int w = 0; w < 4; w += 2) {
          mma<H>(scores[i], {some_q.at[w], 0, some_q.at[w + 1], 0}, some_k.at[w], some_k.at[w + 1]);
        }
      }
    }

    // The online softmax.
    float logits[4], new_max = max;
    UNROLL for (int i = 0; i < 4; ++i) {
      const bool is_masked = offsets[i] == negative_infinity();
      logits[i] = is_masked ? negative_infinity() : fmaf(scores[i / 2][i % 2], scale, offsets[i]);
      new_max = fmaxf(new_max, logits[i]);
    }
    new_max = warp_reduce<4>(new_max, [](float a, float b) { return fmaxf(a, b); });
    const float rescale = __expf(max - new_max);
    max = new_max;
    total *= rescale;
    u32 high_pairs[2] = {}, low_pairs[2] = {};  // Two halves keep a weight's float32 accuracy.
    UNROLL for (int i = 0; i < 4; ++i) {
      const float weight = __expf(logits[i] - new_max);
      const H high = weight, low = weight - high;
      total += weight;
      high_pairs[i / 2] |= u32(high.bits) << 16 * (i % 2);
      low_pairs[i / 2] |= u32(low.bits) << 16 * (i % 2);
    }

    // The lane's sums are those of heads 2t and 2t + 1.
    const float rescales[2] = {__shfl_sync(ALL_LANES, rescale, 8 * t), __shfl_sync(ALL_LANES, rescale, 8 * t + 4)};
    UNROLL for (int j = 0; j < DV / 16; ++j) {
      u32 transposed[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const u32 even_key = values[i / 2 * 2][j / 4].at[j % 4], odd_key = values[i / 2 * 2 + 1][j / 4].at[j % 4];
        transposed[i] = __byte_perm(even_key, odd_key, i % 2 ? HIGH_HALVES : LOW_HALVES);
        sums[j][i] *= rescales[i % 2];
      }
      mma<H>(sums[j], transposed, high_pairs[0], high_pairs[1]);
      mma<H>(sums[j], transposed, low_pairs[0], low_pairs[1]);
    }
  }

  total = warp_reduce<4>(total, Sum{});
  if (t == 0 && g < HEADS) shared.warps[warp].softmax[g] = {max, total};
  UNROLL for (int j = 0; j < DV / 16; j += 2) {
    UNROLL for (int i = 0; i < 2; ++i) {
      if (2 * t + i >= HEADS) break;
      float* to = shared.warps[warp].values[2 * t + i] + j / 4 * 64 + 8 * g + j % 4 * 2;
      *reinterpret_cast<Vector<float, 4>*>(to) = {sums[j][i], sums[j][2 + i], sums[j + 1][i], sums[j + 1][2 + i]};
    }
  }
}
