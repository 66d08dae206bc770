// One block lists the places of the COUNT smallest or LARGEST keys of a long row, in rising order of place.
#include "generated/block.cuh"
#include "radix_select.cuh"

// It lies in shared memory. Only the top BITS of the keys tell them apart.
template <u32 COUNT, bool LARGEST, int BITS> struct TopK {
  static constexpr u32 RUN = 8;  // Neighbours that a thread takes at each turn.
  using Bins = Histogram<THREADS, 8>;
  Bins histogram;
  u32 warp_counts[2][WARPS];

  // Of equal keys, it takes those that a stable sort would. So for the largest, it goes through the row backwards.
  template <class Key> DEVICE void select(Key key, u32 length, u32* out) {
    const auto load = [&](u32 start, u32(&ranks)[RUN]) {
      UNROLL for (u32 i = 0; i < RUN; ++i) {
        const u32 at = math::min(start + i, length - 1);
        ranks[i] = (LARGEST ? ~key(length - 1 - at) : key(at)) >> (32 - BITS);
      }
    };
    u32 ranks[RUN], last = 0, ties = COUNT;  // In the end, the last rank that is taken, and how often.
    histogram.clear();
    _Pragma("unroll 1") for (int shift = BITS - 8; shift >= 0; shift -= 8) {
      _Pragma("unroll 1") for (u32 start = RUN * threadIdx.x; start < length; start += RUN * THREADS) {
        load(start, ranks);
        UNROLL for (u32 i = 0; i < RUN; ++i) {
          if (start + i < length && (ranks[i] ^ last) >> shift < Bins::BINS) histogram.add(ranks[i], shift, 1);
        }
      }
      last |= histogram.choose_bin(ties) << shift;
    }

    // A turn's counts of better and of equal ranks share a word.
    constexpr u32 EQUAL = 1 << 16;
    u32 all_better = 0, all_equal = 0;
    _Pragma("unroll 1") for (u32 turn = 0; turn * RUN * THREADS < length; ++turn) {
      const u32 start = RUN * (turn * THREADS + threadIdx.x);
      u32 kinds[RUN], own = 0, whole = 0;
      load(start, ranks);
      UNROLL for (u32 i = 0; i < RUN; ++i) {
        own += kinds[i] = start + i >= length || ranks[i] > last ? 0 : ranks[i] == last ? EQUAL : 1;
      }
      u32 before = Bins::sum_of_earlier_lanes(own);
      if (threadIdx.x % 32 == 31) warp_counts[turn % 2][threadIdx.x / 32] = before + own;
      __syncthreads();
      UNROLL for (u32 warp = 0; warp < WARPS; ++warp) {
        before += warp < threadIdx.x / 32 ? warp_counts[turn % 2][warp] : 0;
        whole += warp_counts[turn % 2][warp];
      }
      UNROLL for (u32 i = 0; i < RUN; ++i) {
        const u32 equal = all_equal + before / EQUAL, place = all_better + before % EQUAL + math::min(equal, ties);
        if (kinds[i] == 1 || (kinds[i] && equal < ties)) {
          out[LARGEST ? COUNT - 1 - place : place] = LARGEST ? length - 1 - start - i : start + i;
        }
        before += kinds[i];
      }
      all_better += whole % EQUAL, all_equal += whole / EQUAL;
    }
  }
};
