// The pool's work for calls that run op by op. Parameter: STAGE, one of "assign", "fill" and "gather" by number.
#include "experts.cuh"

// `gather` copies one part of each expert out of the pool or the host. If `counted`, no `assign` came before it.
extern "C" __global__ void KERNEL(const Layer* __restrict__ layer, const u32* numbers, void* out, int count, int p, int counted) {
  if constexpr (STAGE == 0) assign_slots(*layer, numbers, count, static_cast<u32*>(out));
  if constexpr (STAGE == 1) fill_slots(*layer, numbers, count, blockIdx.x, gridDim.x);
  if constexpr (STAGE == 2) {
    const u64 began = nanoseconds();
    const Layer::Part part = layer->part(p);
    const u32 key = layer->key(numbers[blockIdx.y]), slot_after = layer->slot_after[key];
    const Words4* from = slot_after ? part.pool + (slot_after - 1) * part.size : part.host + layer->homes[key] * part.size;
    Words4* to = static_cast<Words4*>(out) + blockIdx.y * part.size;
    for (u32 chunk = blockIdx.x; chunk * CHUNK < part.size; chunk += gridDim.x) copy_chunk(from, to, part.size, chunk);
    if (!counted || blockIdx.x || threadIdx.x) return;
    if (p == 0) atomicAdd(slot_after ? &layer->ledger->hits : &layer->ledger->misses, 1ull);
    if (blockIdx.y == count - 1) atomicAdd(&layer->ledger->stalled_nanoseconds, nanoseconds() - began);
  }
}
