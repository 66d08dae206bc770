// A pool of experts on the GPU, filled from pinned host memory and managed by the GPU itself, so no host waits.
//
// An expert has several parts, such as one projection's scales. In the pool and on the host, each part is one stack.
#include "reduce.cuh"

struct Ledger {
  u64 hits, misses, stalled_nanoseconds;
  u32 clock, hand;
};

constexpr u32 MOST_PARTS = 9, WINDOW = 256, MISSED = 1u << 31;

// One layer's view of its store. An expert's key is `first` plus its number. experts/store.py writes this.
struct Layer {
  Ledger* ledger;
  u32 *slot_after, *key_after, *used;  // By key, by slot and by slot. The first two are one more, or 0 for none.
  const u32* homes;                    // By key: the slot on the host.
  u64 slots, first, experts;
  struct Part {
    Words4* pool;
    const Words4* host;
    u64 start, size;  // In Words4. Past the last part, `start` is the size of an expert.
  } parts[MOST_PARTS + 1];

  DEVICE u32 key(u32 expert) const { return first + least(u64(expert), experts - 1); }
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
        oldest = most(oldest, u64(now - used[slot]) << 32 | slot);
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

// Block `block` of `blocks` copies its share of `size` words, with several loads in flight across the bus.
template <class From, class To> DEVICE void copy_share(u32 size, u32 block, u32 blocks, From from, To to) {
  constexpr u32 STEPS = 4;
  _Pragma("unroll 1") for (u32 first = block * blockDim.x * STEPS + threadIdx.x; first < size; first += blocks * blockDim.x * STEPS) {
    Words4 words[STEPS];
    UNROLL for (u32 i = 0; i < STEPS; ++i) {
      if (first + i * blockDim.x < size) words[i] = load_fresh(from(first + i * blockDim.x));
    }
    UNROLL for (u32 i = 0; i < STEPS; ++i) {
      if (first + i * blockDim.x < size) *to(first + i * blockDim.x) = words[i];
    }
  }
}

// Copy in the experts whose tickets say MISSED.
DEVICE void fill_slots(const Layer& layer, const u32* tickets, u32 count, u32 block, u32 blocks) {
  const u64 began = nanoseconds();
  _Pragma("unroll 1") for (u32 i = 0, turn = block; i < count; ++i) {
    if (!(tickets[i] & MISSED)) continue;
    const u32 slot = tickets[i] & ~MISSED, home = load_fresh(layer.homes + layer.key_after[slot] - 1);
    const auto part = [&](u32 word) -> const Layer::Part& {
      u32 found = 0;
      UNROLL for (u32 p = 1; p < MOST_PARTS; ++p) found += word >= layer.parts[p].start;
      return layer.parts[found];
    };
    const auto from = [&](u32 word) { return part(word).host + (home * part(word).size + word - part(word).start); };
    const auto to = [&](u32 word) { return part(word).pool + (slot * part(word).size + word - part(word).start); };
    copy_share(layer.parts[MOST_PARTS].start, turn, blocks, from, to);
    turn = (turn + blocks / 4 + 1) % blocks;  // Uneven shares go to other blocks next time.
  }
  if (block == 0 && threadIdx.x == 0) layer.ledger->stalled_nanoseconds += nanoseconds() - began;
}
