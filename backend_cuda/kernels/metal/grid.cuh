// Metal's thread attributes, one method each, on blocks that are one-dimensional.
//
// Metal rescales the threadgroups at the far edges of the grid, and packs what is left into full SIMD groups. A block
// does the same, and its spare threads return at once.
#include "metal/maths.cuh"

namespace msl::metal::inner {

struct Thread {
  uint3 grid, asked, group;

  // A grid beyond CUDA's limits is FOLDED: the blocks are numbered along y and z, and there may be too many.
  template <bool FOLDED> static DEVICE Thread locate(uint3 grid, uint3 asked) {
    if (!FOLDED) return {grid, asked, {blockIdx.x, blockIdx.y, blockIdx.z}};
    const uint3 groups = ceil_div<uint3>(grid, asked);
    const u32 number = blockIdx.z * gridDim.y + blockIdx.y;
    return {grid, asked, {number % groups.x, number / groups.x % groups.y, number / groups.x / groups.y}};
  }

  static DEVICE u32 volume(uint3 size) { return size.x * size.y * size.z; }
  DEVICE bool exists() const { return group.z * asked.z < grid.z && threadIdx.x < volume(threads_per_threadgroup()); }

  DEVICE uint3 threads_per_grid() const { return grid; }
  DEVICE uint3 threadgroups_per_grid() const { return ceil_div<uint3>(grid, asked); }
  DEVICE uint3 threadgroup_position_in_grid() const { return group; }
  DEVICE uint3 dispatch_threads_per_threadgroup() const { return asked; }
  DEVICE uint3 threads_per_threadgroup() const { return min(asked, grid - group * asked); }
  DEVICE uint3 thread_position_in_grid() const { return group * asked + thread_position_in_threadgroup(); }
  DEVICE uint3 thread_position_in_threadgroup() const {
    if (asked.y * asked.z == 1) return {threadIdx.x, 0, 0};
    const uint3 size = threads_per_threadgroup();
    return {threadIdx.x % size.x, threadIdx.x / size.x % size.y, threadIdx.x / size.x / size.y};
  }
  DEVICE u32 thread_index_in_threadgroup() const { return threadIdx.x; }

  DEVICE u32 threads_per_simdgroup() const { return 32; }
  DEVICE u32 thread_execution_width() const { return 32; }
#define METAL_GROUP(name, WIDTH)                                                                          \
  DEVICE u32 thread_index_in_##name() const { return threadIdx.x % WIDTH; }                               \
  DEVICE u32 name##_index_in_threadgroup() const { return threadIdx.x / WIDTH; }                          \
  DEVICE u32 name##s_per_threadgroup() const { return ceil_div<u32>(volume(threads_per_threadgroup()), WIDTH); } \
  DEVICE u32 dispatch_##name##s_per_threadgroup() const { return ceil_div<u32>(volume(asked), WIDTH); }
  METAL_GROUP(simdgroup, 32)
  METAL_GROUP(quadgroup, 4)
#undef METAL_GROUP
};

}  // namespace msl::metal::inner
