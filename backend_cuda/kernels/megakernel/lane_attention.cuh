// One span of attention in plain arithmetic, for any type and width. LANES lanes share a key, in runs of WIDTH values.
#include "megakernel/attention.cuh"

// query(head, run), key(j, run) and value(j, run) give a Run. bias(head, j) is -infinity for a hidden key.
template <int HEADS, int DK, int DV, int WIDTH, int LANES, class A, class Q, class K, class V, class B>
DEVICE void accumulate_on_lanes(const A& span, typename A::Shared& shared, float scale, Q query, K key, V value, B bias) {
  constexpr int K_RUNS = ceil_div(DK, WIDTH * LANES), V_RUNS = ceil_div(DV, WIDTH * LANES);
  constexpr int KEYS = math::max(4 / math::max(K_RUNS, V_RUNS), 1), WARP_KEYS = KEYS * 32 / LANES, STRIDE = WARPS * WARP_KEYS;
  using Run = Vector<float, WIDTH>;
  const u32 begin = span.begin, end = span.end;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % LANES, own = threadIdx.x % 32 / LANES;
  float largest[HEADS], total[HEADS] = {}, sums[HEADS][V_RUNS][WIDTH] = {};
  UNROLL for (int h = 0; h < HEADS; ++h) largest[h] = A::LOWEST;

  _Pragma("unroll 1") for (u32 first = begin + warp * WARP_KEYS; first < end; first += STRIDE) {
    const auto row = [&](int i) { return first + i * (32 / LANES) + own; };
    float scores[HEADS][KEYS] = {};
    UNROLL for (int r = 0; r < K_RUNS; ++r) {
      const u32 run = r * LANES + lane;
      if (DK % (WIDTH * LANES) && run >= DK / WIDTH) break;
      Run keys[KEYS];
      UNROLL for (int i = 0; i < KEYS; ++i) keys[i] = key(math::min(row(i), end - 1), run);
      UNROLL for (int h = 0; h < HEADS; ++h) {
        const Run q = query(h, run);
        UNROLL for (int i = 0; i < KEYS * WIDTH; ++i) scores[h][i / WIDTH] += q.at[i % WIDTH] * keys[i / WIDTH].at[i % WIDTH];
      }
    }
    Run values[KEYS][V_RUNS];
    UNROLL for (int i = 0; i < KEYS * V_RUNS; ++i) {
      values[i / V_RUNS][i % V_RUNS] = value(math::min(row(i / V_RUNS), end - 1), math::min(i % V_RUNS * LANES + lane, DV / WIDTH - 1u));
    }
    UNROLL for (int h = 0; h < HEADS; ++h) {
      float top = largest[h];
      UNROLL for (int i = 0; i < KEYS; ++i) {
        const float offset = row(i) < end ? bias(h, math::min(row(i), end - 1)) : neg_inf();
        const float score = fmaf(warp_reduce<LANES>(scores[h][i], Sum{}), scale, offset);
        top = fmaxf(top, scores[h][i] = offset == neg_inf() ? neg_inf() : score);
      }
      UNROLL for (int step = LANES; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
      const float rescale = __expf(largest[h] - top);
      largest[h] = top, total[h] *= rescale;
      UNROLL for (int d = 0; d < V_RUNS * WIDTH; ++d) sums[h][d / WIDTH][d % WIDTH] *= rescale;
      UNROLL for (int i = 0; i < KEYS; ++i) {
        const float weight = __expf(scores[h][i] - top);
        total[h] += weight;
        UNROLL for (int d = 0; d < V_RUNS * WIDTH; ++d) {
          // A hidden row may hold anything, NaN included.
          if (weight != 0) sums[h][d / WIDTH][d % WIDTH] += weight * values[i][d / WIDTH].at[d % WIDTH];
        }
      }
    }
  }

  const auto across_keys = [](float sum) {
    UNROLL for (int step = LANES; step < 32; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    return sum;
  };
  UNROLL for (int h = 0; h < HEADS; ++h) {
    total[h] = across_keys(total[h]);
    if (threadIdx.x % 32 == 0) shared.warps[warp].largest_total[h] = {largest[h], total[h]};
    UNROLL for (int r = 0; r < V_RUNS; ++r) {
      Run run;
      UNROLL for (int d = 0; d < WIDTH; ++d) run.at[d] = across_keys(sums[h][r][d]);
      const u32 at = r * LANES + lane;
      if (own == 0 && at < DV / WIDTH) reinterpret_cast<Run*>(shared.warps[warp].values[h])[at] = run;
    }
  }
}
