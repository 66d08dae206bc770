// A whole decode step as one launch. Its blocks are grouped into phases, and each waits only for the phases it reads.
//
// The GPU starts blocks in order, and a phase reads only earlier ones, so what a block waits for is always running or
// done. Meanwhile it sits on a multiprocessor and prefetches its weights. That hides both the launch and the memory
// latency that separate kernels would pay.
#include "generated/block.cuh"
#include "reduce.cuh"

// The block's arguments lead its shared memory. The first three are its phase's body, first block and counter.
DEVICE u64& argument(int index) { return reinterpret_cast<u64*>(shared_bytes())[index]; }
template <class T> DEVICE T* pointer(int index) { return global_pointer<T>(argument(index)); }

// MLX passes only 32-bit numbers, so an address of ours comes as two: its low 31 bits, and the rest.
DEVICE u64 address(int low, int high) { return u64(high) << 31 | u64(low); }

// Launches take turns on two sets of counters, and each clears the set that the one before it used.
DEVICE void clear_counters(u64 counters, u32 bytes) {
  for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < bytes / 16; i += gridDim.x * THREADS) global_pointer<Words4>(counters)[i] = {};
}

// `table` starts with a (first, count) for each block, naming its entries. An entry has a slot in its top 12 bits, and
// the rest is added to that parameter of the kernel. Past the `pointers`, slots name the `others`: first, a zero.
template <class Others> DEVICE void load_arguments(u64 table, const u64& first, u32 pointers, Others others) {
  const auto span = global_pointer<const Vector<u32, 2>>(table)[blockIdx.x];
  for (u32 i = threadIdx.x; i < span.at[1]; i += THREADS) {
    const u64 entry = global_pointer<const u64>(table)[span.at[0] + i];
    const u32 slot = entry >> 52;
    argument(i) = (entry << 12 >> 12) + (slot < pointers ? parameter(first, slot) : others(slot - pointers));
  }
  __syncthreads();
}

// Wait for `count` phases. From argument `first` on, each has its counter and its number of blocks.
DEVICE void wait_for_phases(int first, int count) {
  for (int i = threadIdx.x; i < count; i += THREADS) wait_until(pointer<u32>(first + 2 * i), argument(first + 2 * i + 1));
  __syncthreads();
}

DEVICE void finish_block(bool timed) {
  __syncthreads();
  if (threadIdx.x) return;
  add_releasing(pointer<u32>(2));
  if (timed) record_latest_time(pointer<u64>(2) + 1);
}

// Prefetch this block's share of an array that its whole phase reads.
DEVICE void prefetch_share(int index, u32 bytes, u32 share, u32 block) {
  if (block * share < bytes) prefetch(pointer<u8>(index) + block * share, math::min(share, bytes - block * share), threadIdx.x, THREADS);
}
