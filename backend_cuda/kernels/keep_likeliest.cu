// Top-k and top-p: a block copies a row of log-probabilities, with -inf in place of the unlikely ones.
//
// If `count` is positive, it keeps that many, and of equal values the first. Otherwise it keeps each value for which
// the larger ones hold less than `share` of the probability. The limit is found a byte at a time, from histograms of
// integers, so nothing is sorted and runs repeat. Parameters: X, THREADS.
#include "radix_select.cuh"

#define ROLLED _Pragma("unroll 1")  // Unrolling would double the time to compile.

constexpr int BINS = Histogram<THREADS, 32>::BINS, PACKET = 16 / sizeof(X);
constexpr int RANK_BITS = same<X, bf16> ? 16 : same<X, f16> ? 24 : 32;  // The bytes of a float that X can fill.
constexpr float WHOLE = 1u << 31;  // The row's probability, in the units of a histogram.
using Packet = Vector<X, PACKET>;

__shared__ Histogram<THREADS, 32> histogram;
__shared__ float scratch[THREADS / 32];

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

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const X* __restrict__ x, X* __restrict__ out, int width, int count, float share) {
  x += u64(blockIdx.x) * width, out += u64(blockIdx.x) * width;
  histogram.clear();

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
      if ((rank ^ last_rank) >> shift >= BINS) return;
      histogram.add(rank, shift, fmaxf(__expf(value - top) * scale + 0.5f, least_weight));
    });
    last_rank |= histogram.choose_bin(wanted) << shift;
  }

  u32 last_index = ~0u;
  if (count && histogram.totals[last_rank & 255] > wanted) {  // Only some of the equal values may stay.
    last_index = 0;
    ROLLED for (int shift = width > 1 << 24 ? 24 : width > 1 << 16 ? 16 : 8; shift >= 0; shift -= 8) {
      const u32 end = math::min(last_index + (u64(BINS) << shift), u64(width));
      for_each(x, last_index, end, [&](u32 index, float value) {
        if (rank_of(value) == last_rank) histogram.add(index, shift, 1);
      });
      last_index |= histogram.choose_bin(wanted) << shift;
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
