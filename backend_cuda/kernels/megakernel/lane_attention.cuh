// One split of attention in plain arithmetic, for any type and width. LANES lanes share a key, in runs of WIDTH values.
#include "megakernel/attention.cuh"

// query(head, run), key(j, run) and value(j, run) give a Run. bias(head, j) is -infinity for a hidden key.
template <int HEADS, int DK, int DV, int WIDTH, int LANES, class S, class Q, class K, class V, class B>
DEVICE void accumulate_on_lanes(const S& split, typename S::Shared& shared, float scale, Q query, K key, V value,
                                B bias) {
  constexpr int K_RUNS = ceil_div(DK, WIDTH * LANES), V_RUNS = ceil_div(DV, WIDTH * LANES);
  constexpr int TEAMS = 32 / LANES;  // Of lanes, in a warp.
  constexpr int WARP_KEYS = S::KEYS_PER_TURN / WARPS, KEYS = WARP_KEYS / TEAMS;
  using Run = Vector<float, WIDTH>;
  const u32 begin = split.begin, end = split.end;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % LANES, team = threadIdx.x % 32 / LANES;
  float max[HEADS], total[HEADS] = {}, sums[HEADS][V_RUNS][WIDTH] = {};
  UNROLL for (int h = 0; h < HEADS; ++h) max[h] = S::LOWEST;

  _Pragma("unroll 1") for (u32 first = begin + warp * WARP_KEYS; first < end; first += S::KEYS_PER_TURN) {
    const auto row = [&](int i) { return first + i * TEAMS + team; };
    const auto clamped_row = [&](int i) { return math::min(row(i), end - 1); };

    float scores[HEADS][KEYS] = {};
    UNROLL for (int r = 0; r < K_RUNS; ++r) {
      const u32 run = r * LANES + lane;
      if (DK % (WIDTH * LANES) && run >= DK / WIDTH) break;
      Run keys[KEYS];
      UNROLL for (int i = 0; i < KEYS; ++i) keys[i] = key(clamped_row(i), run);
      UNROLL for (int h = 0; h < HEADS; ++h) {
        const Run q = query(h, run);
        UNROLL for (int i = 0; i < KEYS; ++i) {
          UNROLL for (int d = 0; d < WIDTH; ++d) scores[h][i] += q.at[d] * keys[i].at[d];
        }
      }
    }

    Run values[KEYS][V_RUNS];
    UNROLL for (int i = 0; i < KEYS; ++i) {
      UNROLL for (int r = 0; r < V_RUNS; ++r) {
        values[i][r] = value(clamped_row(i), math::min(r * LANES + lane, DV / WIDTH - 1u));
      }
    }

    UNROLL for (int h = 0; h < HEADS; ++h) {
      float new_max = max[h];
      UNROLL for (int i = 0; i < KEYS; ++i) {
        const float offset = row(i) < end ? bias(h, clamped_row(i)) : negative_infinity();
        const float score = fmaf(warp_reduce<LANES>(scores[h][i], Sum{}), scale, offset);
        scores[h][i] = offset == negative_infinity() ? negative_infinity() : score;
        new_max = fmaxf(new_max, scores[h][i]);
      }
      UNROLL for (int step = LANES; step < 32; step *= 2) {
        new_max = fmaxf(new_max, __shfl_xor_sync(ALL_LANES, new_max, step));
      }
      const float rescale = __expf(max[h] - new_max);
      max[h] = new_max;
      total[h] *= rescale;
      UNROLL for (int r = 0; r < V_RUNS; ++r) {
        UNROLL for (int d = 0; d < WIDTH; ++d) sums[h][r][d] *= rescale;
      }
      UNROLL for (int i = 0; i < KEYS; ++i) {
        const float weight = __expf(scores[h][i] - new_max);
        total[h] += weight;
        UNROLL for (int r = 0; r < V_RUNS; ++r) {
          UNROLL for (int d = 0; d < WIDTH; ++d) {
            if (weight != 0) sums[h][r][d] += weight * values[i][r].at[d];  // A hidden row may hold NaN.
          }
        }
      }
    }
  }

  const auto sum_over_teams = [](float sum) {
    UNROLL for (int step = LANES; step < 32; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    return sum;
  };
  UNROLL for (int h = 0; h < HEADS; ++h) {
    total[h] = sum_over_teams(total[h]);
    if (threadIdx.x % 32 == 0) shared.warps[warp].softmax[h] = {max[h], total[h]};
    UNROLL for (int r = 0; r < V_RUNS; ++r) {
      Run run;
      UNROLL for (int d = 0; d < WIDTH; ++d) run.at[d] = sum_over_teams(sums[h][r][d]);
      const u32 at = r * LANES + lane;
      if (team == 0 && at < DV / WIDTH) reinterpret_cast<Run*>(shared.warps[warp].values[h])[at] = run;
    }
  }
}
