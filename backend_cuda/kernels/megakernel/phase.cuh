// A whole decode step as one launch. Its blocks are grouped into phases, and each waits only for the phases it reads.
//
// The GPU starts blocks in order, and a phase reads only earlier ones, so what a block waits for is always running or
// done. Meanwhile it sits on a multiprocessor and prefetches its weights. That hides both the launch and the memory
// latency that separate kernels would pay.
#include "generated/block.cuh"
#include "reduce.cuh"

// The block's arguments lead its shared memory. The first three are the same kind for every phase.
enum { BODY, FIRST_BLOCK, COUNTER };
DEVICE u64& argument(int index) { return reinterpret_cast<u64*>(shared_bytes())[index]; }
template <class T> DEVICE T* pointer(int index) { return global_pointer<T>(argument(index)); }

// If TIMED is defined, a phase leaves three times after its counter. The first two are those of its first block.
enum Moment { STARTED = 1, READY, FINISHED };
DEVICE void record(Moment moment) {
#ifdef TIMED
  const bool counts = moment == FINISHED || blockIdx.x == argument(FIRST_BLOCK);
  if (counts && threadIdx.x == 0) record_latest_time(pointer<u64>(COUNTER) + moment);
#endif
}

// MLX passes only 32-bit numbers, so an address of ours comes as two: its low 31 bits, and the rest.
DEVICE u64 address(int low, int high) { return u64(high) << 31 | u64(low); }

// Launches take turns on two sets of counters, and each clears the set that the one before it used.
DEVICE void clear_counters(u64 counters, u32 bytes) {
  for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < bytes / sizeof(Words4); i += gridDim.x * THREADS) {
    global_pointer<Words4>(counters)[i] = {};
  }
}

// `table` starts with a (start, count) for each block, naming its entries. An entry is an offset, with the number of a
// base in its top bits. The first bases are the kernel's `pointers` parameters, from `first`. `others` has the rest.
template <class Others> DEVICE void load_arguments(u64 table, const u64& first, u32 pointers, Others others) {
  constexpr int OFFSET_BITS = 52;
  const auto head = global_pointer<const Vector<u32, 2>>(table)[blockIdx.x];
  const u32 start = head.at[0], count = head.at[1];
  for (u32 i = threadIdx.x; i < count; i += THREADS) {
    const u64 entry = global_pointer<const u64>(table)[start + i];
    const u32 base = entry >> OFFSET_BITS;
    const u64 offset = entry % (1ull << OFFSET_BITS);
    argument(i) = offset + (base < pointers ? parameter(first, base) : others(base - pointers));
  }
  __syncthreads();
  record(STARTED);
}

// Wait for `count` phases. From argument `first` on, each has its counter and its number of blocks.
DEVICE void wait_for_phases(int first, int count) {
  for (int i = threadIdx.x; i < count; i += THREADS) {
    wait_until(pointer<u32>(first + 2 * i), argument(first + 2 * i + 1));
  }
  __syncthreads();
  record(READY);
}

DEVICE void finish_block() {
  __syncthreads();
  record(FINISHED);
  if (threadIdx.x == 0) add_releasing(pointer<u32>(COUNTER));
}

// Prefetch this block's slice of an array that its whole phase reads.
DEVICE void prefetch_slice(int index, u32 bytes, u32 slice, u32 block) {
  const u32 start = block * slice;
  if (start < bytes) prefetch(pointer<u8>(index) + start, math::min(slice, bytes - start), threadIdx.x, THREADS);
}
