// Sorts of rows in shared memory, by a whole block.
#include "generated/block.cuh"
#include "generated/elements.cuh"

// Unsigned keys in the order of the values, with NaN last. The largest u32 is left free.
DEVICE u32 sort_key(float value) {
  const u32 bits = __float_as_uint(value + 0.0f);
  return value != value ? 0xfffffffeu : bits >> 31 ? ~bits : bits | 0x80000000u;
}
template <class T> DEVICE u32 sort_key(T value) {
  return math::min(u32(value) ^ (T(-1) < T(0) ? 0x80000000u : 0), 0xfffffffeu);
}

// Sort each row stably, by counting the keys that precede each. Rows are N long, and SPLIT lanes share one count.
template <int ROWS, int N> DEVICE void argsort_rows(const u32* keys, u32* order) {
  constexpr u32 WIDTH = N % 4 ? 1 : 4, SPLIT = 4 * ROWS * N <= THREADS ? 4 : 2 * ROWS * N <= THREADS ? 2 : 1;
  _Pragma("unroll 1") for (u32 first = 0; first < ROWS * N; first += THREADS / SPLIT) {
    const u32 at = math::min(first + threadIdx.x / SPLIT, ROWS * N - 1u), i = at % N, part = threadIdx.x % SPLIT;
    const u32 *row = keys + at - i, key = row[i];
    u32 rank = 0;
    _Pragma("unroll 8") for (u32 j = part * WIDTH; j < N; j += SPLIT * WIDTH) {
      const auto others = load<WIDTH>(row + j);
      const u32 bound = key + (j + WIDTH <= i);
      UNROLL for (int c = 0; c < WIDTH; ++c) rank += others.at[c] < bound;
    }
    rank = warp_reduce<SPLIT>(rank, Sum{});
    const auto neighbours = load<WIDTH>(row + i / WIDTH * WIDTH);
    UNROLL for (int c = 0; c < WIDTH - 1; ++c) rank += c < i % WIDTH && neighbours.at[c] == key;
    if (part == 0 && first + threadIdx.x / SPLIT < ROWS * N) order[at - i + rank] = i;
  }
}

// The same, but only for the first END places of each row, or the last -END. A warp picks them one by one.
template <int ROWS, int N, int END> DEVICE void argsort_ends(const u32* keys, u32* order) {
  constexpr u32 OWN = ceil_div(N, 32);
  const auto mirrored = [](u32 i) { return END < 0 ? i : N - 1 - i; };
  _Pragma("unroll 1") for (u32 row = threadIdx.x / 32; row < ROWS; row += WARPS) {
    u32 own[OWN];  // The largest is wanted next, and zero is taken.
    UNROLL for (u32 i = 0, at = threadIdx.x % 32; i < OWN; ++i, at += 32) {
      own[i] = at >= N ? 0 : END < 0 ? keys[row * N + at] + 1 : ~keys[row * N + mirrored(at)];
    }
    _Pragma("unroll 1") for (u32 place = 0; place < math::max(END, -END); ++place) {
      u32 best = 0, found = 0;
      UNROLL for (u32 i = 0; i < OWN; ++i) best = math::max(best, own[i]);
      best = warp_max(best);
      UNROLL for (u32 i = 0; i < OWN; ++i) found = own[i] == best ? 32 * i + threadIdx.x % 32 : found;
      found = warp_max(found);
      UNROLL for (u32 i = 0; i < OWN; ++i) own[i] = found == 32 * i + threadIdx.x % 32 ? 0 : own[i];
      if (threadIdx.x % 32 == 0) order[row * N + mirrored(N - 1 - place)] = mirrored(found);
    }
  }
}
