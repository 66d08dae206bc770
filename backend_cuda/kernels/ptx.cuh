// Every piece of inline PTX, with its form for sm_75. tests/emulator/ has a twin of this file for the CPU.
#include "scalars.cuh"

extern __shared__ __align__(1024) Words4 dynamic_shared[];
DEVICE u8* shared_bytes() { return reinterpret_cast<u8*>(dynamic_shared); }

DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Converting a pair is several times faster than converting one value.
DEVICE u16 float_to_f16(float value) {
#if __CUDA_ARCH__ >= 800
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %1;" : "=r"(bits) : "f"(value));
#else
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#endif
  return bits;
}

// The nearest float that a bf16 can hold.
DEVICE float round_to_bf16(float value) {
  u32 bits = __float_as_uint(value);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(value), "f"(0.0f));
  return __uint_as_float(bits);
#else
  return __uint_as_float(value != value ? 0x7fff0000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
#endif
}

DEVICE u16 float_to_bf16(float value) { return __float_as_uint(round_to_bf16(value)) >> 16; }

// Two values, rounded to H and packed.
template <class H> DEVICE u32 round_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 bits;
  if constexpr (same<H, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
#else
  return H(low).bits | u32(H(high).bits) << 16;
#endif
}

// exp2f without its care for results under 1e-38, which takes three more instructions.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The quotient of two bf16 values, within 2 ulp of a float. That rounds to the same bf16 as the exact one, which is never
// so near a tie. An exact division branches, and loads do not move across a branch.
DEVICE float divide_bf16(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

// (a & mask) | b. The compiler spends two instructions on this when both are constants.
DEVICE u32 and_or(u32 a, u32 mask, u32 b) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(mask), "r"(b));
  return result;
}

// One value in both halves of a word. An instruction on pairs can then read it from one half, at no cost.
DEVICE u32 duplicate(u16 bits) {
  u32 pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(bits));
  return pair;
}

// a * b + c on two packed values of type H, rounded once. bf16 needs sm_80.
template <class H> DEVICE u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (same<H, f16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// d (16x8) += a (16x16) * b (16x8) on tensor cores. bf16 needs sm_80.
template <class H> DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
#define MMA(type)                                                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, " \
      "{%0,%1,%2,%3};"                                                                                       \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (same<H, f16>) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#undef MMA
#else
  static_assert(same<H, f16>, "sm_75 has no bf16 tensor cores");
  UNROLL for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

// Four 8x8 matrices of halves in shared memory, TRANS or not, as `mma` takes them. Each lane names one row.
template <bool TRANS> DEVICE Words4 ldmatrix(const Words4* row) {
  Words4 v;
#define LOAD(how)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])         \
               : "r"(u32(__cvta_generic_to_shared(row))))
  if constexpr (TRANS) {
    LOAD(".trans");
  } else {
    LOAD("");
  }
#undef LOAD
  return v;
}

// Load read-only words that are used once, leaving L1 to the activations.
template <int N> DEVICE Vector<u32, N> load_once(const void* from) {
  Vector<u32, N> v;
  if constexpr (N == 4) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
                 : "l"(from));
  } else if constexpr (N == 2) {
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0,%1}, [%2];" : "=r"(v.at[0]), "=r"(v.at[1]) : "l"(from));
  } else {
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(v.at[0]) : "l"(from));
  }
  return v;
}

// Store words with no branch, which the compiler would put around the work that makes them too.
template <int N> DEVICE void store_if(bool condition, void* to, const Vector<u32, N>& v) {
#define STORE(type, words, ...)                                                          \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." type " [%1], " words "; }" \
               ::"r"(int(condition)), "l"(to), __VA_ARGS__)
  if constexpr (N == 4) {
    STORE("v4.u32", "{%2,%3,%4,%5}", "r"(v.at[0]), "r"(v.at[1]), "r"(v.at[2]), "r"(v.at[3]));
  } else if constexpr (N == 2) {
    STORE("v2.u32", "{%2,%3}", "r"(v.at[0]), "r"(v.at[1]));
  } else {
    STORE("u32", "%2", "r"(v.at[0]));
  }
#undef STORE
}

// base + row * pitch in one instruction. Left to itself, the compiler hoists the product into two more registers.
DEVICE const void* row_address(const void* base, u32 row, u32 pitch) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(row), "r"(pitch));
  return base;
}

// Start a copy of 16 aligned bytes into shared memory, or of zeros if `valid` is false.
DEVICE void cp_async(Words4* to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  const u32 address = static_cast<u32>(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(valid ? 16 : 0));
#else
  *to = valid ? load_once<4>(from) : Words4{};
#endif
}

// The same for WORDS words of weights, which are read once and so leave L2 first. Needs sm_80.
template <int WORDS> DEVICE void cp_async_streaming(void* to, const void* from, bool valid) {
  const u32 address = static_cast<u32>(__cvta_generic_to_shared(to)), size = valid ? 4 * WORDS : 0;
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#define STREAM(level)                                                                     \
  asm volatile("cp.async." level ".shared.global.L2::cache_hint.L2::256B [%0], [%1], %2, %3, %4;" \
               ::"r"(address), "l"(from), "n"(4 * WORDS), "r"(size), "l"(policy))
  if constexpr (WORDS == 4) {
    STREAM("cg");
  } else {
    STREAM("ca");
  }
#undef STREAM
}

// The same for 4, 8 or 16 BYTES that several blocks may read, or no copy unless it is `wanted`. L2 fetches the 256
// bytes around them. Needs sm_80.
template <int BYTES> DEVICE void cp_async_prefetching(void* to, const void* from, bool wanted) {
#define COPY(level)                                                                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async." level ".shared.global.L2::256B [%0], [%1], %2; }" \
               ::"r"(u32(__cvta_generic_to_shared(to))), "l"(from), "n"(BYTES), "r"(int(wanted)))
  if constexpr (BYTES == 16) {
    COPY("cg");
  } else {
    COPY("ca");
  }
#undef COPY
}

// Close a batch of copies, and wait until at most PENDING of this thread's batches are unfinished.
DEVICE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int PENDING> DEVICE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

DEVICE void cp_async_wait_all() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // wgmma reads through another proxy.
#endif
}

// A barrier for the whole block that, unlike __syncthreads, warps may reach at different places in the code.
DEVICE void sync_anywhere() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Ask for `bytes` to be brought into L2. `thread` of `threads` does its share.
DEVICE void prefetch(const void* from, u32 bytes, u32 thread, u32 threads) {
  const u64 start = __cvta_generic_to_global(from);
#if __CUDA_ARCH__ >= 900
  const u32 whole = (u32(start) % 16 + bytes) / 16 * 16;
  if (thread == 0 && whole) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start / 16 * 16), "r"(whole));
#else
  _Pragma("unroll 1") for (u32 at = 64 * thread; at < bytes; at += 64 * threads) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(start + at));
  }
#endif
}

DEVICE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
#else
  UNROLL for (int step = 16; step; step /= 2) value = math::max(value, __shfl_xor_sync(ALL_LANES, value, step));
#endif
  return value;
}

// Wait for the kernels before this one, and let the next begin. See runtime/direct.py.
DEVICE void follow_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  u32 blocks;
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 %0, %%nctaid.x;" : "=r"(blocks)::"memory");
  if (blocks == 0) __trap();  // Without a branch, the compiler may move read-only loads before the wait.
#endif
}

// Counters that order blocks: what a block wrote before it adds is visible to one that has read the sum.
DEVICE void add_releasing(u32* counter) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory"); }

DEVICE u32 take_ticket(u32* counter) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
}

// Gives up after some seconds, so that a fault ends in an error rather than a hang.
DEVICE void wait_until(const u32* counter, u32 target) {
  _Pragma("unroll 1") for (u32 tries = 0; tries < 1u << 24; ++tries) {
    u32 seen;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (seen >= target) return;
  }
  __trap();
}

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now)::"memory");
  return now;
}

DEVICE void record_latest_time(u64* latest) {
  asm volatile("red.global.max.u64 [%0], %1;" ::"l"(latest), "l"(nanoseconds()) : "memory");
}

// A kernel's parameter by number, given its first. All up to that one must be 8 bytes wide.
DEVICE u64 parameter(const u64& first, u32 index) {
  const u64* all = &first;
  asm("" : "+l"(all));
  return all[index];
}

// A pointer that was kept as a number. Knowing its space lets loads move past stores to shared memory.
template <class T> DEVICE T* global_pointer(u64 address) { return static_cast<T*>(__cvta_global_to_generic(address)); }

// Hopper only: d (64 x 8 USED) = a (64x16) * b, plus d if `add`. Four warps call it, each with 16 rows as for `mma`.
// It runs in the background: put calls between `wgmma_fence` and `wgmma_commit_and_wait`, and read d only after `wgmma_pin`.
//
// b points into a tile of shared memory that is aligned to 1,024 bytes. It has 128 bytes per column, and column c
// keeps its 16-byte piece p at p ^ c % 8. If PANEL is given, those lines are b's rows instead, and each further 64
// columns lie PANEL pieces on. A constant `offset` from b costs fewer instructions than another pointer.
template <class H, int USED, int PANEL = 0, int ALL>
DEVICE void wgmma(float (&d)[ALL][4], const u32 (&a)[4], const Words4* b, bool add, u32 offset = 0) {
  const u64 layout = 1ull << 62 | 64ull << 32 | (PANEL ? PANEL : 1) << 16;  // 128-byte swizzle; 64 pieces per 8 lines.
  const u32 piece = u32(__cvta_generic_to_shared(b)) / 16;
  const u64 descriptor = layout >> 32 << 32 | (piece + (u32(layout) + offset));
#define D1(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define D2(j) D1(j), D1(j + 1)
#define D4(j) D2(j), D2(j + 2)
#define R8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define R16 R8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define R24 R16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define R32 R24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define R40 R32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define R48 R40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define R64 R48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TYPED(type, n, sums, operands, flag, turn, ...)                                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type \
               "." type " {" sums "}, " operands ", p, 1, 1, " turn "; }"                                          \
               : __VA_ARGS__                                                                                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"(int(add)), "n"(int(PANEL > 0)))
#define WIDE(n, ...)                                                     \
  if constexpr (8 * USED == n && same<H, f16>) TYPED("f16", n, __VA_ARGS__); \
  if constexpr (8 * USED == n && same<H, bf16>) TYPED("bf16", n, __VA_ARGS__)
  static_assert(USED % 2 == 0 && USED != 14 && USED <= 16);
  WIDE(16, R8, "{%8,%9,%10,%11}, %12", "%13", "%14", D2(0));
  WIDE(32, R16, "{%16,%17,%18,%19}, %20", "%21", "%22", D4(0));
  WIDE(48, R24, "{%24,%25,%26,%27}, %28", "%29", "%30", D4(0), D2(4));
  WIDE(64, R32, "{%32,%33,%34,%35}, %36", "%37", "%38", D4(0), D4(4));
  WIDE(80, R40, "{%40,%41,%42,%43}, %44", "%45", "%46", D4(0), D4(4), D2(8));
  WIDE(96, R48, "{%48,%49,%50,%51}, %52", "%53", "%54", D4(0), D4(4), D4(8));
  WIDE(128, R64, "{%64,%65,%66,%67}, %68", "%69", "%70", D4(0), D4(4), D4(8), D4(12));
}

template <int = 0> DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Close a batch, and wait until at most PENDING batches still run.
template <int PENDING> DEVICE void wgmma_commit_and_wait() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keep the compiler from reading d before the wait.
template <int USED, int ALL> DEVICE void wgmma_pin(float (&d)[ALL][4]) {
  UNROLL for (int j = 0; j < USED; ++j) asm volatile("" : D1(j)::"memory");
}

// Keep the compiler from computing a after the fence, which would make each wgmma wait for the one before.
DEVICE void wgmma_pin(u32 (&a)[4]) { asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])); }

// Hopper only: the two halves of `wgmma_commit_and_wait`.
template <int = 0> DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// `wgmma` with all 64 rows of a in shared memory too, laid out as b's columns are.
template <class H, int USED> DEVICE void wgmma_shared(float (&d)[USED][4], const Words4* a, const Words4* b, bool add) {
  const u64 layout = 1ull << 62 | 64ull << 32 | 1 << 16;
  const u64 a_descriptor = layout | u32(__cvta_generic_to_shared(a)) >> 4;
  const u64 b_descriptor = layout | u32(__cvta_generic_to_shared(b)) >> 4;
#undef TYPED
#define TYPED(type, n, sums, operands, flag, ...)                                                                   \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type \
               "." type " {" sums "}, " operands ", p, 1, 1, 0, 0; }"                                              \
               : __VA_ARGS__                                                                                       \
               : "l"(a_descriptor), "l"(b_descriptor), "r"(int(add)))
  static_assert(USED == 8 || USED == 12 || USED == 16);
  WIDE(64, R32, "%32, %33", "%34", D4(0), D4(4));
  WIDE(96, R48, "%48, %49", "%50", D4(0), D4(4), D4(8));
  WIDE(128, R64, "%64, %65", "%66", D4(0), D4(4), D4(8), D4(12));
}

// Hopper only: a warpgroup gives up registers, or takes those that others gave up, until each thread has COUNT.
template <int COUNT> DEVICE void setmaxnreg_decrease() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void setmaxnreg_increase() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Barriers 0 to 15, of which __syncthreads uses 0. `threads` counts both those that wait and those that only arrive.
DEVICE void named_barrier_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_barrier_arrive(u32 id, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Hopper only: a barrier in shared memory. Each phase ends after `arrivals`, and the first has parity 0.
struct alignas(16) Mbarrier {
  u64 state;

  DEVICE void init(u32 arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory"); }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // This takes no branch. One between two batches of `wgmma` can make the compiler run them all in turn.
  DEVICE void arrive_if(bool condition) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(address()),
                 "r"(int(condition))
                 : "memory");
  }

  // Arrive once this thread's `cp_async` copies so far are done.
  DEVICE void arrive_after_copies() { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory"); }

  // Wait until the phase of this parity has ended. For a new barrier, parity 1 has. A fault ends in a trap, not a hang.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred p; .reg .u32 tries;"
        "mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra DONE; mov.u32 tries, 0;"
        "AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra DONE;"
        "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 0x400000; @p bra AGAIN; trap; DONE: }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  DEVICE u32 address() { return __cvta_generic_to_shared(this); }
};
