// Just enough of CUDA to run a kernel on the CPU. Blocks run in order, but see overtaking.h. Each thread is a fiber.
//
// A warp runs alone until it waits for the block, so a missing __syncthreads gives a wrong result, not a lucky one.
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Barrier {
  unsigned members, arrived, round;
  void release_if_full() {
    if (arrived && arrived == members) arrived = 0, ++round;
  }
};

struct Fiber {
  jmp_buf resume;
  char *stack, *deepest;  // It uses its stack from `deepest` up.
  Barrier* waiting;
  unsigned round, exchanges;
  bool done;
};

constexpr size_t STACK = 256 << 10, SHARED_LIMIT = 256 << 10, SLOT = 32;
constexpr size_t GUARD = 1024;  // Bytes after a block's shared memory that it must not change.
enum Status { FINISHED, DEADLOCK, SHARED_OVERRUN };
static Fiber fibers[1024], *current;
static Barrier block, warps[32];
static jmp_buf scheduler;
static void (*body)();
alignas(1024) static unsigned char shared[SHARED_LIMIT], slots[32][2][32][SLOT];

static void pause() {
  current->deepest = static_cast<char*>(__builtin_frame_address(0)) - 256;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

static void wait(Barrier& barrier) {
  current->waiting = &barrier, current->round = barrier.round;
  ++barrier.arrived;
  barrier.release_if_full();
  pause();
}

// What the running block last found that it must wait for.
static struct Awaited {
  const unsigned* counter;
  unsigned target;
} awaited;
static Barrier other_blocks;

static void wait_for_other_blocks(Awaited condition) {
  awaited = condition;
  current->waiting = &other_blocks, current->round = other_blocks.round;
  pause();
}

static unsigned thread() { return current - fibers; }

// Publish a value, and return a function that reads any lane's.
template <class T> auto exchange(const T& value) {
  static_assert(sizeof(T) <= SLOT);
  auto& lanes = slots[thread() / 32][current->exchanges++ % 2];
  memcpy(lanes[thread() % 32], &value, sizeof(T));
  wait(warps[thread() / 32]);
  return [&lanes](unsigned lane) -> const T& { return *reinterpret_cast<const T*>(lanes[lane % 32]); };
}

static void fiber_main() {
  for (;;) {
    pause();
    body();
    current->done = true;
    for (Barrier* barrier : {&block, &warps[thread() / 32]}) --barrier->members, barrier->release_if_full();
  }
}

static void start_block(unsigned threads, unsigned shared_size) {
  memset(shared, 0xff, shared_size + GUARD);
  block = {threads};
  for (unsigned i = 0; i < threads; ++i) {
    current = &fibers[i];
    if (!current->stack) {
      ucontext_t context;
      getcontext(&context);
      context.uc_stack = {current->stack = static_cast<char*>(malloc(STACK)), 0, STACK};
      makecontext(&context, fiber_main, 0);
      if (!_setjmp(scheduler)) setcontext(&context);
    }
    current->waiting = nullptr, current->exchanges = 0, current->done = false;
    if (i % 32 == 0) warps[i / 32] = {threads - i < 32 ? threads - i : 32};
  }
}

// Run the block until it ends, or none of its threads can go on.
static Status run_block(unsigned threads, unsigned shared_size) {
  while (block.members) {
    bool any = false;
    for (unsigned first = 0; first < threads; first += 32) {
      for (bool moved = true; moved; any |= moved) {
        moved = false;
        for (unsigned i = first; i < first + 32 && i < threads; ++i) {
          current = &fibers[i];
          if (current->done || (current->waiting && current->waiting->round == current->round)) continue;
          threadIdx = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
          moved = true;
          if (!_setjmp(scheduler)) _longjmp(current->resume, 1);
        }
      }
    }
    if (!any) return DEADLOCK;
  }
  for (unsigned at = 0; at < GUARD; ++at) {
    if (shared[shared_size + at] != 0xff) return SHARED_OVERRUN;
  }
  return FINISHED;
}

static void** arguments;

template <class... A, size_t... I> void call(void (*kernel)(A...), std::index_sequence<I...>) {
  kernel(*static_cast<A*>(arguments[I])...);
}
template <class... A> void call(void (*kernel)(A...)) { call(kernel, std::index_sequence_for<A...>{}); }
template <class... A> int arity(void (*)(A...)) { return sizeof...(A); }

static Status launch(void (*kernel)(), void** values, const dim3* sizes, unsigned shared_size) {
  body = kernel, arguments = values, gridDim = sizes[0], blockDim = sizes[1];
  for (size_t i = 0; i < size_t(gridDim.x) * gridDim.y * gridDim.z; ++i) {
    blockIdx = {unsigned(i % gridDim.x), unsigned(i / gridDim.x % gridDim.y), unsigned(i / gridDim.x / gridDim.y)};
    const unsigned threads = blockDim.x * blockDim.y * blockDim.z;
    start_block(threads, shared_size);
    if (const Status status = run_block(threads, shared_size)) return status;
  }
  return FINISHED;
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block); }
inline void __syncwarp(unsigned = 0) { emulator::wait(emulator::warps[emulator::thread() / 32]); }
inline void __threadfence() {}
template <class T> T __shfl_sync(unsigned, T value, int lane) { return emulator::exchange(value)(lane); }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) {
  return emulator::exchange(value)(emulator::thread() ^ mask);
}
template <class T> T atomicAdd(T* at, T value) { return std::exchange(*at, *at + value); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
inline float rsqrtf(float value) { return 1 / sqrtf(value); }

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((a | (unsigned long long)b << 32) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
