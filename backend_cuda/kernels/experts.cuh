// A pool of experts on the GPU, filled from pinned host memory and managed by the GPU itself, so no host waits.
//
// An expert has several parts, such as one projection's scales. In the pool and on the host, each part is one stack.
#include "reduce.cuh"

struct Ledger {
  u64 hits, misses, stalled_nanoseconds;
  u32 clock, hand;
};

constexpr u32 WINDOW = 256, MISSED = 1u << 31, COPYING_THREADS = 256, CHUNK = 8 * COPYING_THREADS;

// One layer's view of its store. An expert's key is `first` plus its number. experts/store.py writes this.
struct Layer {
  Ledger* ledger;
  u32 *slot_after, *key_after, *used;  // By key, by slot and by slot. The first two are one more, or 0 for none.
  const u32* homes;                    // By key: the slot on the host.
  u64 slots, first, experts, part_count;
  struct Part {
    Words4* pool;
    const Words4* host;
    u64 size;  // In Words4.
  };

  DEVICE const Part& part(u32 p) const { return reinterpret_cast<const Part*>(this + 1)[p]; }  // They follow it.
  DEVICE u32 key(u32 expert) const { return first + math::min(u64(expert), experts - 1); }
};

// One warp finds each expert a slot, with MISSED if it is still to be filled. A miss takes the least recently used of
// the next WINDOW slots. With at most half as many experts as slots, and as WINDOW, that spares this call's and the last's.
DEVICE void assign_slots(const Layer& layer, const u32* experts, u32 count, u32* tickets) {
  const u32 lane = threadIdx.x, slots = layer.slots, now = layer.ledger->clock + 2;
  u32 *slot_after = layer.slot_after, *used = layer.used, hand = layer.ledger->hand, misses = 0;
  for (u32 i = lane; i < count; i += 32) {
    if (const u32 found = slot_after[layer.key(experts[i])]) used[found - 1] = now;
  }
  _Pragma("unroll 1") for (u32 i = 0; i < count; ++i) {
    __syncwarp();
    const u32 key = layer.key(experts[i]);
    u32 ticket = slot_after[key] - 1;
    if (ticket == ~0u) {
      u64 oldest = 0;
      UNROLL for (u32 j = 0; j < WINDOW; j += 32) {
        const u32 slot = (hand + j + lane) % slots;
        oldest = math::max(oldest, u64(now - used[slot]) << 32 | slot);
      }
      const u32 slot = warp_reduce(oldest, Max{});
      if (lane == 0) {
        if (const u32 evicted = layer.key_after[slot]) slot_after[evicted - 1] = 0;
        slot_after[key] = slot + 1, layer.key_after[slot] = key + 1, used[slot] = now;
      }
      ticket = slot | MISSED, hand = (hand + WINDOW) % slots, ++misses;
    }
    if (lane == 0) tickets[i] = ticket;
  }
  __syncwarp();
  if (lane) return;
  Ledger& ledger = *layer.ledger;
  ledger.clock = now, ledger.hand = hand, ledger.hits += count - misses, ledger.misses += misses;
}

// Copy one chunk of a part that has `size` words, with all its loads in flight across the bus together.
DEVICE void copy_chunk(const Words4* from, Words4* to, u32 size, u32 chunk) {
  constexpr u32 STEPS = CHUNK / COPYING_THREADS;
  Words4 words[STEPS];
  UNROLL for (u32 i = 0, at = chunk * CHUNK + threadIdx.x; i < STEPS; ++i, at += COPYING_THREADS) {
    if (at < size) words[i] = load_once<4>(from + at);
  }
  UNROLL for (u32 i = 0, at = chunk * CHUNK + threadIdx.x; i < STEPS; ++i, at += COPYING_THREADS) {
    if (at < size) to[at] = words[i];
  }
}

// Copy in the experts whose tickets say MISSED. The blocks take the chunks of all their parts in turn.
DEVICE void fill_slots(const Layer& layer, const u32* tickets, u32 count, u32 block, u32 blocks) {
  const u64 began = nanoseconds();
  u32 chunk = block;
  _Pragma("unroll 1") for (u32 i = 0; i < count; ++i) {
    if (!(tickets[i] & MISSED)) continue;
    const u32 slot = tickets[i] & ~MISSED, home = layer.homes[layer.key_after[slot] - 1];
    _Pragma("unroll 1") for (u32 p = 0; p < layer.part_count; ++p) {
      const Layer::Part part = layer.part(p);
      const u32 size = part.size, chunks = ceil_div(size, CHUNK);
      for (; chunk < chunks; chunk += blocks) {
        copy_chunk(part.host + u64(home) * size, part.pool + u64(slot) * size, size, chunk);
      }
      chunk -= chunks;
    }
  }
  if (block == 0 && threadIdx.x == 0) layer.ledger->stalled_nanoseconds += nanoseconds() - began;
}
