// Attention for one query token: a block takes HEADS heads that share their keys, and one span of those keys.
//
// LANES lanes share a key, each holding runs of WIDTH values. The warps' results merge in shared memory. If there are
// several spans, they merge in global memory, and the block that finishes last does it.
#include "chain/phase.cuh"

template <int HEADS, int DK, int DV, int WIDTH, int LANES, int SPANS> struct Attention {
  static constexpr int K_RUNS = ceil_div(DK, WIDTH * LANES), V_RUNS = ceil_div(DV, WIDTH * LANES);
  static constexpr int KEYS = most(4 / most(K_RUNS, V_RUNS), 1), WARP_KEYS = KEYS * 32 / LANES, STRIDE = WARPS * WARP_KEYS;
  static constexpr float LOWEST = -3.4028235e38f;
  using Run = Vector<float, WIDTH>;

  // Sums of exp(score - largest), with and without the values.
  struct alignas(16) Partial {
    float values[HEADS][DV];
    Vector<float, 2> largest_total[HEADS];
  };
  struct Shared {
    Partial warps[WARPS];
    u32 ticket;
  };

  u32 span, spans, begin, end;

  DEVICE Attention(u32 span, u32 length) : span(span) {
    const u32 keys = ceil_div(length, u32(SPANS * STRIDE)) * STRIDE;
    spans = ceil_div(length, keys), begin = span * keys, end = least(begin + keys, length);
  }

  // query(head, run), key(j, run) and value(j, run) give a Run. bias(head, j) is -infinity for a hidden key.
  template <class Q, class K, class V, class B>
  DEVICE void accumulate(Shared& shared, float scale, Q query, K key, V value, B bias) const {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % LANES, own = threadIdx.x % 32 / LANES;
    const float hidden = __uint_as_float(0xff800000);
    float largest[HEADS], total[HEADS] = {}, sums[HEADS][V_RUNS][WIDTH] = {};
    UNROLL for (int h = 0; h < HEADS; ++h) largest[h] = LOWEST;

    _Pragma("unroll 1") for (u32 first = begin + warp * WARP_KEYS; first < end; first += STRIDE) {
      const auto row = [&](int i) { return first + i * (32 / LANES) + own; };
      float scores[HEADS][KEYS] = {};
      UNROLL for (int r = 0; r < K_RUNS; ++r) {
        const u32 run = r * LANES + lane;
        if (DK % (WIDTH * LANES) && run >= DK / WIDTH) break;
        Run keys[KEYS];
        UNROLL for (int i = 0; i < KEYS; ++i) keys[i] = key(least(row(i), end - 1), run);
        UNROLL for (int h = 0; h < HEADS; ++h) {
          const Run q = query(h, run);
          UNROLL for (int i = 0; i < KEYS * WIDTH; ++i) scores[h][i / WIDTH] += q.at[i % WIDTH] * keys[i / WIDTH].at[i % WIDTH];
        }
      }
      Run values[KEYS][V_RUNS];
      UNROLL for (int i = 0; i < KEYS * V_RUNS; ++i) {
        values[i / V_RUNS][i % V_RUNS] = value(least(row(i / V_RUNS), end - 1), least(i % V_RUNS * LANES + lane, DV / WIDTH - 1u));
      }
      UNROLL for (int h = 0; h < HEADS; ++h) {
        float top = largest[h];
        UNROLL for (int i = 0; i < KEYS; ++i) {
          const float offset = row(i) < end ? bias(h, least(row(i), end - 1)) : hidden;
          const float score = fmaf(warp_reduce<LANES>(scores[h][i], Sum{}), scale, offset);
          top = fmaxf(top, scores[h][i] = offset == hidden ? hidden : score);
        }
        UNROLL for (int step = LANES; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
        const float shrink = __expf(largest[h] - top);
        largest[h] = top, total[h] *= shrink;
        UNROLL for (int d = 0; d < V_RUNS * WIDTH; ++d) sums[h][d / WIDTH][d % WIDTH] *= shrink;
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

  static constexpr int EACH = HEADS * DV > THREADS && WIDTH > 1 ? 2 : 1;  // Outputs that a thread merges at once.
  struct Merged {
    float largest, total;
    Vector<float, EACH> values;

    // Batches of eight have their loads in flight together.
    DEVICE void add(const Partial* parts, u32 count, u32 head, u32 d) {
      _Pragma("unroll 1") for (u32 first = 0; first < count; first += 8) {
        Vector<float, 2> stats[8];
        Vector<float, EACH> some[8];
        float top = largest;
        UNROLL for (u32 i = 0; i < 8; ++i) {
          const Partial& part = parts[least(first + i, count - 1)];
          stats[i] = part.largest_total[head], some[i] = *reinterpret_cast<const Vector<float, EACH>*>(&part.values[head][d]);
          top = fmaxf(top, stats[i].at[0]);
        }
        const float shrink = __expf(largest - top);
        largest = top, total *= shrink;
        UNROLL for (int e = 0; e < EACH; ++e) values.at[e] *= shrink;
        UNROLL for (u32 i = 0; i < 8; ++i) {
          const float weight = first + i < count ? __expf(stats[i].at[0] - top) : 0.0f;
          total += weight * stats[i].at[1];
          UNROLL for (int e = 0; e < EACH; ++e) values.at[e] += weight * some[i].at[e];
        }
      }
    }
  };

  // After a barrier. `parts` and `ticket` belong to this group of heads. sink(head) is -infinity if there is none.
  template <class T, class S> DEVICE void finish(Shared& shared, Partial* parts, u32* ticket, S sink, T* out) const {
    _Pragma("unroll 1") for (int level = 0;; ++level) {
      const bool last = level || spans == 1;
      _Pragma("unroll 1") for (u32 at = EACH * threadIdx.x; at < HEADS * DV; at += EACH * THREADS) {
        const u32 head = at / DV, d = at % DV;
        const float own = sink(head);
        Merged merged = last && own > LOWEST ? Merged{own, 1.0f, {}} : Merged{LOWEST, 0.0f, {}};
        merged.add(level ? parts : shared.warps, level ? spans : WARPS, head, d);
        UNROLL for (int e = 0; e < EACH; ++e) {
          if (last) out[at + e] = merged.total == 0 ? 0.0f : __fdividef(merged.values.at[e], merged.total);
          if (!last) parts[span].values[head][d + e] = merged.values.at[e];
        }
        if (!last && d == 0) parts[span].largest_total[head] = {merged.largest, merged.total};
      }
      if (last) return;
      __syncthreads();
      if (threadIdx.x == 0) shared.ticket = take_ticket(ticket);
      __syncthreads();
      if (shared.ticket + 1 < spans) return;
    }
  }
};
