// Attention for one query token: a block takes HEADS heads that share their keys, and one split of those keys.
//
// lane_attention.cuh or tensor_attention.cuh leaves each warp's result in shared memory, where they merge. If there
// are several splits, they merge in global memory, and the block that finishes last does it.
#include "megakernel/phase.cuh"

// The block makes DV values of each head, and heads are PITCH apart in the result. Its warps together take STRIDE keys
// at each turn. There are blocks for MAX_SPLITS splits, of which a short context uses fewer.
template <int HEADS, int DV, int PITCH, int STRIDE, int MAX_SPLITS> struct KvSplit {
  static constexpr int KEYS_PER_TURN = STRIDE;
  static constexpr int MAX_UNSPLIT_TURNS = 3;  // A merge in global memory takes as long as two more turns.
  static constexpr float LOWEST = -3.4028235e38f;

  struct alignas(8) Softmax {
    float max, total;  // The largest score, and the sum of exp(score - max).
  };
  struct alignas(16) Partial {
    float values[HEADS][DV];  // Weighted by exp(score - max).
    Softmax softmax[HEADS];
  };
  struct Shared {
    Partial warps[WARPS];
    u32 ticket;
  };

  u32 index, count;  // This split, and those in use.
  u32 begin, end;    // Its keys.

  DEVICE KvSplit(u32 index, u32 length) : index(index) {
    const u32 turns = ceil_div(length, u32(MAX_SPLITS * STRIDE));
    const u32 keys = length <= MAX_UNSPLIT_TURNS * STRIDE ? length : turns * STRIDE;
    count = ceil_div(length, keys);
    begin = index * keys;
    end = math::min(begin + keys, length);
  }

  // Outputs that a thread merges at once: as few as let the block make them all in one turn.
  static constexpr int OUTPUTS = HEADS * DV;
  static constexpr int EACH = OUTPUTS > 2 * THREADS && DV % 4 == 0 ? 4 : OUTPUTS > THREADS && DV % 2 == 0 ? 2 : 1;
  using Values = Vector<float, EACH>;

  struct Merged {
    float max, total;
    Values values;

    DEVICE void add(const Partial* parts, u32 count, u32 head, u32 d) {
      constexpr u32 BATCH = 8;  // Parts whose loads are in flight together.
      _Pragma("unroll 1") for (u32 first = 0; first < count; first += BATCH) {
        Softmax softmax[BATCH];
        Values some[BATCH];
        float new_max = max;
        UNROLL for (u32 i = 0; i < BATCH; ++i) {
          const Partial& part = parts[math::min(first + i, count - 1)];
          softmax[i] = part.softmax[head];
          some[i] = *reinterpret_cast<const Values*>(&part.values[head][d]);
          new_max = fmaxf(new_max, softmax[i].max);
        }
        const float rescale = __expf(max - new_max);
        max = new_max;
        total *= rescale;
        UNROLL for (int e = 0; e < EACH; ++e) values.at[e] *= rescale;
        UNROLL for (u32 i = 0; i < BATCH; ++i) {
          const float weight = first + i < count ? __expf(softmax[i].max - new_max) : 0.0f;
          total += weight * softmax[i].total;
          UNROLL for (int e = 0; e < EACH; ++e) values.at[e] += weight * some[i].at[e];
        }
      }
    }
  };

  // After a barrier. `parts` and `ticket` belong to this group of heads. sink(head) is -infinity if there is none.
  // The first round merges the warps, and the second the splits. They are one loop so that they share their code.
  template <class T, class S> DEVICE void finish(Shared& shared, Partial* parts, u32* ticket, S sink, T* out) const {
    _Pragma("unroll 1") for (int round = 0;; ++round) {
      const bool last = round || count == 1;
      _Pragma("unroll 1") for (u32 at = EACH * threadIdx.x; at < OUTPUTS; at += EACH * THREADS) {
        const u32 head = at / DV, d = at % DV;
        const float sink_score = sink(head);
        Merged merged = last && sink_score > LOWEST ? Merged{sink_score, 1.0f, {}} : Merged{LOWEST, 0.0f, {}};
        merged.add(round ? parts : shared.warps, round ? count : WARPS, head, d);
        UNROLL for (int e = 0; e < EACH; ++e) {
          const float sum = merged.values.at[e];
          if (last) out[head * PITCH + d + e] = merged.total == 0 ? 0.0f : __fdividef(sum, merged.total);
          if (!last) parts[index].values[head][d + e] = sum;
        }
        if (!last && d == 0) parts[index].softmax[head] = {merged.max, merged.total};
      }
      if (last) return;
      __syncthreads();
      if (threadIdx.x == 0) shared.ticket = take_ticket(ticket);
      __syncthreads();
      if (shared.ticket + 1 < count) return;
    }
  }
};
