// Attention for one query token: a block takes HEADS heads that share their keys, and one span of those keys.
//
// lane_attention.cuh or tensor_attention.cuh leaves each warp's result in shared memory, where they merge. If there
// are several spans, they merge in global memory, and the block that finishes last does it.
#include "megakernel/phase.cuh"

DEVICE float neg_inf() { return __uint_as_float(0xff800000); }

// The block makes DV of the PITCH values in each head. Its warps together take STRIDE keys at a time.
template <int HEADS, int DV, int PITCH, int STRIDE, int SPANS> struct Attention {
  static constexpr float LOWEST = -3.4028235e38f;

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
    // A merge in global memory takes as long as two more turns.
    const u32 keys = length <= 3 * STRIDE ? length : ceil_div(length, u32(SPANS * STRIDE)) * STRIDE;
    spans = ceil_div(length, keys), begin = span * keys, end = math::min(begin + keys, length);
  }

  // Outputs that a thread merges at once.
  static constexpr int EACH = HEADS * DV > 2 * THREADS && DV % 4 == 0 ? 4 : HEADS * DV > THREADS && DV % 2 == 0 ? 2 : 1;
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
          const Partial& part = parts[math::min(first + i, count - 1)];
          stats[i] = part.largest_total[head], some[i] = *reinterpret_cast<const Vector<float, EACH>*>(&part.values[head][d]);
          top = fmaxf(top, stats[i].at[0]);
        }
        const float rescale = __expf(largest - top);
        largest = top, total *= rescale;
        UNROLL for (int e = 0; e < EACH; ++e) values.at[e] *= rescale;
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
          if (last) out[head * PITCH + d + e] = merged.total == 0 ? 0.0f : __fdividef(merged.values.at[e], merged.total);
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
