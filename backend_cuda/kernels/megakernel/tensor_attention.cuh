// One span of attention on tensor cores, for up to 8 heads of half precision. A warp takes 16 keys at a time.
//
// Lane (g, t) scores head g against keys 2t and 2t + 1 of each eight. Those weights are just the columns that the
// transposed values need, so they never leave the lane. Both products read memory in whole vectors, in whatever order
// along the head that gives.
#include "megakernel/attention.cuh"

// query(head), key(j) and value(j) give rows. If `spare` is given, it stands in for the values of hidden keys, which
// may hold NaN. All heads must then hide the same keys.
template <int HEADS, int DK, int DV, class H, class A, class Q, class K, class V, class B>
DEVICE void accumulate_on_tensor_cores(const A& span, typename A::Shared& shared, float scale, Q query, K key, V value,
                                       B bias, const H* spare) {
  const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, head = math::min(g, HEADS - 1u);
  const auto vectors = [](const H* row) { return reinterpret_cast<const Words4*>(row); };
  const Words4* q = vectors(query(head)) + t;
  float largest = A::LOWEST, total = 0, sums[DV / 16][4] = {};

  _Pragma("unroll 1") for (u32 first = span.begin + 16 * warp; first < span.end; first += 16 * WARPS) {
    float offsets[4], scores[2][4] = {};
    Words4 values[4][DV / 64];
    const Words4* keys[2];
    UNROLL for (int i = 0; i < 2; ++i) keys[i] = vectors(key(math::min(first + 8 * i + g, span.end - 1))) + t;
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 row = first + i / 2 * 8 + 2 * t + i % 2, inside = math::min(row, span.end - 1);
      const float offset = bias(head, inside);
      const Words4* from = vectors(spare && offset == neg_inf() ? spare : value(inside)) + g;
      offsets[i] = row < span.end ? offset : neg_inf();
      UNROLL for (int c = 0; c < DV / 64; ++c) values[i][c] = from[8 * c];
    }
    _Pragma("unroll 4") for (int c = 0; c < DK / 32; ++c) {
      const Words4 own = q[4 * c];
      UNROLL for (int i = 0; i < 2; ++i) {
        const Words4 other = keys[i][4 * c];
        UNROLL for (int h = 0; h < 4; h += 2) mma<H>(scores[i], {own.at[h], 0, own.at[h + 1], 0}, other.at[h], other.at[h + 1]);
      }
    }

    float weights[4], top = largest;
    UNROLL for (int i = 0; i < 4; ++i) {
      top = fmaxf(top, weights[i] = offsets[i] == neg_inf() ? neg_inf() : fmaf(scores[i / 2][i % 2], scale, offsets[i]));
    }
    top = warp_reduce<4>(top, [](float a, float b) { return fmaxf(a, b); });
    const float rescale = __expf(largest - top);
    largest = top, total *= rescale;
    u32 terms[2][2] = {};  // Two halves keep a weight's float32 accuracy.
    UNROLL for (int i = 0; i < 4; ++i) {
      const float weight = __expf(weights[i] - top);
      const H high = weight, low = weight - high;
      total += weight, terms[0][i / 2] |= u32(high.bits) << 16 * (i % 2), terms[1][i / 2] |= u32(low.bits) << 16 * (i % 2);
    }
    const float rescales[2] = {__shfl_sync(ALL_LANES, rescale, 8 * t), __shfl_sync(ALL_LANES, rescale, 8 * t + 4)};
    UNROLL for (int j = 0; j < DV / 16; ++j) {
      u32 transposed[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        transposed[i] = __byte_perm(values[i / 2 * 2][j / 4].at[j % 4], values[i / 2 * 2 + 1][j / 4].at[j % 4], i % 2 ? 0x7632 : 0x5410);
        sums[j][i] *= rescales[i % 2];
      }
      UNROLL for (int term = 0; term < 2; ++term) mma<H>(sums[j], transposed, terms[term][0], terms[term][1]);
    }
  }

  total = warp_reduce<4>(total, Sum{});
  if (t == 0 && g < HEADS) shared.warps[warp].largest_total[g] = {largest, total};
  UNROLL for (int j = 0; j < DV / 16; j += 2) {
    UNROLL for (int i = 0; i < 2; ++i) {
      if (2 * t + i >= HEADS) break;
      float* to = shared.warps[warp].values[2 * t + i] + j / 4 * 64 + 8 * g + j % 4 * 2;
      *reinterpret_cast<Vector<float, 4>*>(to) = {sums[j][i], sums[j][2 + i], sums[j + 1][i], sums[j + 1][2 + i]};
    }
  }
}
