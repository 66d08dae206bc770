// What the Metal headers need beyond cuda.h: warp functions for only some lanes, and a few more intrinsics.
namespace emulator {

// Lanes that have returned are no longer members of the warp's barrier.
static Barrier& gathering(unsigned lanes) {
  static Barrier some[32][32];
  if (lanes == ~0u) return warps[thread() / 32];
  if (!(lanes >> thread() % 32 & 1)) abort();
  Barrier& barrier = some[thread() / 32][__builtin_ctz(lanes)];
  barrier.members = __builtin_popcount(lanes);
  return barrier;
}

// Return every lane's value. Lanes that are absent give `absent`.
static const unsigned* gather(unsigned lanes, unsigned value, unsigned absent) {
  static unsigned values[32][33][2][32];
  Barrier& barrier = gathering(lanes);
  unsigned* all = values[thread() / 32][lanes == ~0u ? 32 : __builtin_ctz(lanes)][barrier.round % 2];
  for (int i = 0; i < 32 && !barrier.arrived; ++i) all[i] = absent;
  all[thread() % 32] = value;
  wait(barrier);
  return all;
}

}  // namespace emulator

// The least that CUDA promises: no two lanes are ever found together by chance.
inline unsigned __activemask() { return 1u << emulator::thread() % 32; }
inline unsigned __shfl_sync(unsigned lanes, unsigned value, unsigned from) {
  return emulator::gather(lanes, value, ~0u)[from];
}
inline unsigned __shfl_sync(unsigned lanes, unsigned value, int from) {
  return __shfl_sync(lanes, value, unsigned(from));
}
inline unsigned __ballot_sync(unsigned lanes, bool test) {
  const unsigned* tests = emulator::gather(lanes, test, 0);
  unsigned votes = 0;
  for (int i = 0; i < 32; ++i) votes |= tests[i] << i;
  return votes;
}
#define __syncwarp(lanes) emulator::wait(emulator::gathering(lanes))

template <class T> T atomicCAS(T* at, T expected, T value) { return std::exchange(*at, *at == expected ? value : *at); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __clzll(unsigned long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline unsigned long long __brevll(unsigned long long bits) {
  unsigned long long reversed = 0;
  for (int i = 0; i < 64; ++i) reversed |= (bits >> i & 1) << (63 - i);
  return reversed;
}
inline float sinpif(float x) { return sin(M_PI * x); }
inline float cospif(float x) { return cos(M_PI * x); }
