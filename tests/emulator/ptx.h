// The CPU twin of kernels/ptx.cuh.
inline u8* shared_bytes() { return emulator::shared; }

inline float f16_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u16 float_to_f16(float value) { return __builtin_bit_cast(u16, _Float16(value)); }
inline u16 float_to_bf16(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline float round_to_bf16(float value) { return __uint_as_float(u32(float_to_bf16(value)) << 16); }

template <class H> u32 round_pair(float low, float high) { return H(low).bits | u32(H(high).bits) << 16; }
inline float divide_bf16(float a, float b) { return a * (1 / double(b)); }
inline float fast_exp2(float x) { return exp2f(x); }
inline u32 duplicate(u16 bits) { return bits * 0x10001u; }
inline u32 and_or(u32 a, u32 mask, u32 b) { return (a & mask) | b; }

template <class H> float half_of(u32 pair, int half) {
  static_assert(same<H, f16> || __CUDA_ARCH__ >= 800, "sm_75 has no bf16 arithmetic");
  return same<H, f16> ? f16_to_float(pair >> 16 * half) : __uint_as_float(pair >> 16 * half << 16);
}

template <class H> u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 result = 0;
  for (int i = 0; i < 2; ++i) {
    const float value = fmaf(half_of<H>(a, i), half_of<H>(b, i), half_of<H>(c, i));
    result |= u32(same<H, f16> ? float_to_f16(value) : float_to_bf16(value)) << 16 * i;
  }
  return result;
}

template <class H> void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  struct Fragments {
    u32 a[4], b[2];
  };
  const auto lanes = emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int g = emulator::thread() % 32 / 4, t = emulator::thread() % 4;
  for (int i = 0; i < 4; ++i) {
    double sum = d[i];
    for (int k = 0; k < 16; ++k) {
      sum += double(half_of<H>(lanes(4 * g + k % 8 / 2).a[i / 2 + k / 8 * 2], k % 2)) *
             half_of<H>(lanes(4 * (2 * t + i % 2) + k % 8 / 2).b[k / 8], k % 2);
    }
    d[i] = sum;
  }
}

template <bool TRANS> Words4 ldmatrix(const Words4* row) {
  const auto lanes = emulator::exchange(*row);
  const int g = emulator::thread() % 32 / 4, t = emulator::thread() % 4;
  const auto half = [&](int lane) { return lanes(lane).at[g / 2] >> g % 2 * 16 & 0xffff; };
  Words4 v;
  for (int i = 0; i < 4; ++i) v.at[i] = TRANS ? half(8 * i + 2 * t) | half(8 * i + 2 * t + 1) << 16 : lanes(8 * i + g).at[t];
  return v;
}

template <int N> Vector<u32, N> load_once(const void* from) { return *static_cast<const Vector<u32, N>*>(from); }
template <int N> void store_if(bool condition, void* to, const Vector<u32, N>& v) {
  if (condition) *static_cast<Vector<u32, N>*>(to) = v;
}
inline const void* row_address(const void* base, u32 row, u32 pitch) { return (const u8*)base + u64(row) * pitch; }
inline void cp_async(Words4* to, const void* from, bool valid) { *to = valid ? load_once<4>(from) : Words4{}; }
template <int N> void cp_async_streaming(void* to, const void* from, bool valid) {
  *static_cast<Vector<u32, N>*>(to) = valid ? load_once<N>(from) : Vector<u32, N>{};
}
template <int BYTES> void cp_async_prefetching(void* to, const void* from, bool wanted) {
  if (wanted) cp_async_streaming<BYTES / 4>(to, from, true);
}
inline void cp_async_commit() {}
template <int> void cp_async_wait() {}
inline void cp_async_wait_all() {}
inline void sync_anywhere() { __syncthreads(); }

inline u32 warp_max(u32 value) {
  const auto lanes = emulator::exchange(value);
  for (int i = 0; i < 32; ++i) value = math::max(value, lanes(i));
  return value;
}

inline void prefetch(const void*, u32, u32, u32) {}
inline void follow_earlier_kernels() {}
inline void add_releasing(u32* counter) { ++*counter; }
inline u32 take_ticket(u32* counter) { return (*counter)++; }
inline void wait_until(const u32* counter, u32 target) {
  while (*counter < target) emulator::wait_for_other_blocks({counter, target});
}
inline u64 nanoseconds() {
  static u64 now;
  return now += 1000;
}
inline void record_latest_time(u64* latest) { *latest = nanoseconds(); }
inline u64 parameter(const u64&, u32 index) { return *static_cast<u64*>(emulator::arguments[index]); }
template <class T> T* global_pointer(u64 address) { return reinterpret_cast<T*>(address); }

template <class H, int USED, int PANEL = 0, int ALL>
void wgmma(float (&d)[ALL][4], const u32 (&a)[4], const Words4* b, bool add, u32 offset = 0) {
  b += offset;
  const auto lanes = emulator::exchange(Words4{a[0], a[1], a[2], a[3]});
  const int g = emulator::thread() % 32 / 4, t = emulator::thread() % 4;
  float rows[2][16];
  for (int half = 0; half < 2; ++half) {
    for (int k = 0; k < 16; ++k) rows[half][k] = half_of<H>(lanes(4 * g + k % 8 / 2).at[half + k / 8 * 2], k % 2);
  }
  for (int j = 0; j < USED; ++j) {
    for (int odd = 0; odd < 2; ++odd) {
      const int column = 2 * t + odd;
      double upper = add ? d[j][odd] : 0, lower = add ? d[j][2 + odd] : 0;
      for (int k = 0; k < 16; ++k) {
        const int piece = PANEL ? j / 8 * PANEL + 8 * k + j % 8 : 8 * (8 * j + column) + k / 8;
        const u64 address = reinterpret_cast<u64>(b + piece);
        const u16* halves = reinterpret_cast<const u16*>(address ^ (address >> 7 & 7) << 4);
        const double value = half_of<H>(halves[PANEL ? column : k % 8], 0);
        upper += rows[0][k] * value;
        lower += rows[1][k] * value;
      }
      d[j][odd] = upper;
      d[j][2 + odd] = lower;
    }
  }
}
inline void wgmma_fence() {}
template <int> void wgmma_commit_and_wait() {}
template <int, class D> void wgmma_pin(D&) {}
inline void wgmma_pin(u32 (&)[4]) {}
inline void wgmma_commit() {}
template <int> void wgmma_wait() {}

template <class H, int USED> void wgmma_shared(float (&d)[USED][4], const Words4* a, const Words4* b, bool add) {
  const int row = emulator::thread() % 128 / 32 * 16 + emulator::thread() % 32 / 4, t = emulator::thread() % 4;
  u32 fragment[4];
  for (int i = 0; i < 4; ++i) {
    const u64 address = reinterpret_cast<u64>(a + 8 * (row + i % 2 * 8) + i / 2);
    fragment[i] = reinterpret_cast<const u32*>(address ^ (address >> 7 & 7) << 4)[t];
  }
  wgmma<H, USED>(d, fragment, b, add);
}

template <int> void setmaxnreg_decrease() {}
template <int> void setmaxnreg_increase() {}

static emulator::Barrier named_barriers[16];
inline void named_barrier_sync(u32 id, u32 threads) {
  named_barriers[id].members = threads;
  emulator::wait(named_barriers[id]);
}
inline void named_barrier_arrive(u32 id, u32 threads) {
  emulator::wait(emulator::warps[emulator::thread() / 32]);
  named_barriers[id].members = threads;
  ++named_barriers[id].arrived;
  named_barriers[id].release_if_full();
}

struct alignas(16) Mbarrier {
  emulator::Barrier state;

  void init(u32 arrivals) { state = {arrivals}; }
  void arrive() { ++state.arrived, state.release_if_full(); }
  void arrive_if(bool condition) {
    if (condition) arrive();
  }
  void arrive_after_copies() { arrive(); }
  void wait(u32 parity) {
    while (state.round % 2 == parity) {
      emulator::current->waiting = &state, emulator::current->round = state.round;
      emulator::pause();
    }
  }
};
