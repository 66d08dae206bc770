// Top-k and top-p: a block copies a row of log-probabilities, with -inf in place of the unlikely ones.
//
// If `count` is positive, it keeps that many, and of equal values the first. Otherwise it keeps each value for which
// the larger ones hold less than `share` of the probability. The limit is found a byte at a time, from histograms of
// integers, so nothing is sorted and runs repeat. Parameters: X, THREADS.
#include "reduce.cuh"

#define ROLLED _Pragma("unroll 1")  // Unrolling would double the time to compile.

constexpr int BINS = 256, PACKET = 16 / sizeof(X);
constexpr int RANK_BITS = same<X, bf16> ? 16 : same<X, f16> ? 24 : 32;  // The bytes of a float that X can fill.
constexpr float WHOLE = 1u << 31;  // The row's probability, in the units of a histogram.
using Packet = Vector<X, PACKET>;

// Each lane has its own copy of the histogram, in its own bank.
__shared__ u32 histograms[BINS][32], totals[BINS], chosen_bin, before_chosen;
__shared__ float scratch[THREADS / 32];

DEVICE float negative_infinity() { return __uint_as_float(0xff800000u); }

// Likelier values have smaller ranks. NaN ranks as -inf, and the two zeros alike.
DEVICE u32 rank_of(float value) {
  const u32 bits = __float_as_uint(fmaxf(value + 0.0f, negative_infinity()));
  return (int(bits) < 0 ? bits : bits ^ 0x7fffffffu) >> (32 - RANK_BITS);
}

// Visit the packets from `begin`, which is a multiple of their size. Past the row's end, they hold -inf.
template <class Visit> DEVICE void for_packets(const X* row, u32 begin, u32 end, Visit visit) {
  const auto read = [&](u32 first) {
    Packet packet;
    if (is_aligned(row, sizeof(Packet)) && first + PACKET <= end) return *reinterpret_cast<const Packet*>(row + first);
    UNROLL for (int i = 0; i < PACKET; ++i) packet.at[i] = first + i < end ? row[first + i] : X(negative_infinity());
    return packet;
  };
  u32 first = begin + threadIdx.x * PACKET;
  Packet next = read(first);
  ROLLED for (; first < end; first += THREADS * PACKET) {
    const Packet packet = next;
    next = read(first + THREADS * PACKET);
    visit(first, packet);
  }
}

template <class Visit> DEVICE void for_each(const X* row, u32 begin, u32 end, Visit visit) {
  for_packets(row, begin, end, [&](u32 first, const Packet& packet) {
    UNROLL for (int i = 0; i < PACKET; ++i) visit(first + i, float(packet.at[i]));
  });
}

DEVICE void add(u32 key, int shift, u32 weight) { atomicAdd(&histograms[key >> shift & 255][threadIdx.x % 32], weight); }

// Return the first bin at which the sum reaches `wanted`, or else the last. Take what precedes it off `wanted`.
// The histograms are left empty.
DEVICE u32 choose_bin(u32& wanted) {
  const u32 lane = threadIdx.x % 32;
  __syncthreads();
  ROLLED for (u32 bin = threadIdx.x / 32; bin < BINS; bin += THREADS / 32) {
    const u32 total = warp_reduce(histograms[bin][lane], Sum{});
    histograms[bin][lane] = 0;
    if (lane == 0) totals[bin] = total;
  }
  __syncthreads();
  if (threadIdx.x < 32) {  // Each lane looks at a run of bins.
    constexpr u32 RUN = BINS / 32;
    u32 own = 0, before = 0;
    for (u32 i = 0; i < RUN; ++i) own += totals[lane * RUN + i];
    ROLLED for (u32 other = 0; other < 32; ++other) {
      const u32 theirs = __shfl_sync(ALL_LANES, own, other);
      before += other < lane ? theirs : 0;
    }
    if (before < wanted && (before + own >= wanted || lane == 31)) {
      u32 bin = lane * RUN;
      ROLLED while (bin < BINS - 1 && before + totals[bin] < wanted) before += totals[bin++];
      chosen_bin = bin, before_chosen = before;
    }
  }
  __syncthreads();
  wanted -= before_chosen;
  return chosen_bin;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const X* __restrict__ x, X* __restrict__ out, int width, int count, float share) {
  x += u64(blockIdx.x) * width, out += u64(blockIdx.x) * width;
  for (u32 bin = threadIdx.x / 32; bin < BINS; bin += THREADS / 32) histograms[bin][threadIdx.x % 32] = 0;
  __syncthreads();

  float top = negative_infinity(), scale = 0;
  if (!count) {
    float own_top = -3e38f, sum = 0;
    for_packets(x, 0, width, [&](u32, const Packet& packet) {
      const float before = own_top;
      UNROLL for (int i = 0; i < PACKET; ++i) own_top = fmaxf(own_top, packet.at[i]);
      sum *= __expf(before - own_top);
      UNROLL for (int i = 0; i < PACKET; ++i) sum += __expf(packet.at[i] - own_top);
    });
    top = block_reduce<THREADS>(own_top, Max{}, scratch);
    scale = WHOLE / block_reduce<THREADS>(sum * __expf(own_top - top), Sum{}, scratch);
  }

  const float least_weight = count > 0;  // Counting gives each value a weight of 1.
  u32 wanted = count ? count : math::max(u32(share * WHOLE), 1u), last_rank = 0;
  ROLLED for (int shift = RANK_BITS - 8; shift >= 0; shift -= 8) {
    for_each(x, 0, width, [&](u32, float value) {
      const u32 rank = rank_of(value);
      if ((rank ^ last_rank) >> shift < BINS) add(rank, shift, fmaxf(__expf(value - top) * scale + 0.5f, least_weight));
    });
    last_rank |= choose_bin(wanted) << shift;
  }

  u32 last_index = ~0u;
  if (count && totals[last_rank & 255] > wanted) {  // Only some of the equal values may stay.
    last_index = 0;
    ROLLED for (int shift = width > 1 << 24 ? 24 : width > 1 << 16 ? 16 : 8; shift >= 0; shift -= 8) {
      const u32 end = math::min(last_index + (u64(BINS) << shift), u64(width));
      for_each(x, last_index, end, [&](u32 index, float value) {
        if (rank_of(value) == last_rank) add(index, shift, 1);
      });
      last_index |= choose_bin(wanted) << shift;
    }
  }

  for_packets(x, 0, width, [&](u32 first, Packet packet) {
    UNROLL for (int i = 0; i < PACKET; ++i) {
      if (rank_of(packet.at[i]) + (first + i > last_index) > last_rank) packet.at[i] = negative_infinity();
    }
    if (is_aligned(out, sizeof(Packet)) && first + PACKET <= width) {
      *reinterpret_cast<Packet*>(out + first) = packet;
    } else {
      UNROLL for (int i = 0; i < PACKET; ++i) {
        if (first + i < width) out[first + i] = packet.at[i];
      }
    }
  });
}
