// Which lanes run a SIMD-group function together.
//
// Metal's lanes move in lockstep, and rejoin after each branch. CUDA's need not, so __activemask() may miss lanes that
// merely lag. Instead, every lane that has not returned reports its place in the source, and the earliest go first.
#include "metal/numbers.cuh"

namespace msl::metal::inner {

struct Place {
  u32 order;
};
constexpr Place FIRST{0}, LAST{~0u};

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE int lowest(u32 lanes) { return __ffs(lanes) - 1; }

__device__ __noinline__ u32 wait_for_turn(u32 order) {
  for (;;) {
    const u32 alive = __ballot_sync(ALL_LANES, true);
    u32 earliest = __shfl_sync(ALL_LANES, order, lowest(alive));
    while (const u32 before = __ballot_sync(ALL_LANES, order < earliest))
      earliest = __shfl_sync(ALL_LANES, order, lowest(before));
    const u32 together = __ballot_sync(ALL_LANES, order == earliest);
    if (order == earliest) return together;
  }
}

// Return the lanes that Metal would have active at `place`.
DEVICE u32 meet(Place place) { return __activemask() == ALL_LANES ? ALL_LANES : wait_for_turn(place.order); }

}  // namespace msl::metal::inner
