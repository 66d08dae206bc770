// Group rows by the matrix that they use. `sorted_indices` is only a hint, so nothing relies on it.
//
// It makes a RoutingTable. A block places one row for each thread. It counts all the routes itself, which is quicker
// than waiting for other blocks. The order within a matrix may vary, but no row's result depends on its place in a
// tile. Parameters: THREADS.
#include "gemm/row_groups.cuh"
#include "types.cuh"

// How many rows use a matrix: before this block's, among them, and after them.
struct Tally {
  u32 before, own, after;
};

// Return the sum of `value` over the threads before this one, plus `total`, and add the whole block's sum to `total`.
DEVICE u32 exclusive_scan(u32 value, u32& total) {
  __shared__ u32 warp_sums[THREADS / 32];
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto scan_warp = [&](u32 sum) {
    UNROLL for (u32 step = 1; step < 32; step *= 2) {
      const u32 other = __shfl_sync(ALL_LANES, sum, int(lane - step) & 31);
      if (lane >= step) sum += other;
    }
    return sum;
  };
  const u32 in_warp = scan_warp(value);
  if (lane == 31) warp_sums[warp] = in_warp;
  __syncthreads();
  const u32 warp_sum = lane < THREADS / 32 ? warp_sums[lane] : 0;
  const u32 up_to_warp = scan_warp(warp_sum);
  const u32 before = total + __shfl_sync(ALL_LANES, up_to_warp - warp_sum, int(warp)) + in_warp - value;
  total += __shfl_sync(ALL_LANES, up_to_warp, 31);
  __syncthreads();
  return before;
}

// There are `per_token` rows for each of integers[0] tokens, or `max_rows` if `per_token` is 0.
extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const u32* __restrict__ routes, const int* __restrict__ integers, u32* words, int per_token, int max_rows,
           int matrices, int max_groups, int limit, int step) {
  Tally* tallies = reinterpret_cast<Tally*>(shared_bytes());
  u32* first_groups = reinterpret_cast<u32*>(tallies + matrices);
  const RoutingTable<u32> table{words, u32(max_groups), u32(limit)};

  const auto route = [&](u32 row) { return math::min(routes[row], matrices - 1u); };
  const u32 own_row = blockIdx.x * THREADS + threadIdx.x;
  const u32 own_matrix = route(math::min(own_row, max_rows - 1u));
  const u32 rows = per_token ? math::min(integers[0] * per_token, max_rows) : max_rows;
  for (u32 i = threadIdx.x; i < matrices; i += THREADS) tallies[i] = {};
  __syncthreads();
  if (blockIdx.x > 0 && blockIdx.x * THREADS >= rows) return;

  constexpr u32 BATCH = 16;  // Loads in flight.
  for (u32 first = threadIdx.x; first < rows; first += BATCH * THREADS) {
    u32 others[BATCH];
    UNROLL for (u32 i = 0; i < BATCH; ++i) {
      const u32 row = first + i * THREADS;
      others[i] = row < rows && row != own_row ? routes[row] : 0;
    }
    UNROLL for (u32 i = 0; i < BATCH; ++i) {
      const u32 row = first + i * THREADS;
      Tally& tally = tallies[math::min(others[i], matrices - 1u)];
      if (row < rows && row != own_row) atomicAdd(row < own_row ? &tally.before : &tally.after, 1u);
    }
  }
  const u32 rank_in_block = own_row < rows ? atomicAdd(&tallies[own_matrix].own, 1u) : 0;
  __syncthreads();

  const auto rows_of = [&](u32 matrix) { return tallies[matrix].before + tallies[matrix].own + tallies[matrix].after; };
  u32 all_groups = 0;
  for (u32 first = 0; first < matrices; first += THREADS) {
    const u32 matrix = first + threadIdx.x;
    const u32 count = matrix < matrices ? rows_of(matrix) : 0;
    const u32 first_group = exclusive_scan(ceil_div(count, u32(limit)), all_groups);
    if (!count) continue;
    first_groups[matrix] = first_group;
    if (blockIdx.x > 0) continue;
    const u32 size = even_group_size(count, limit, step);
    for (u32 done = 0, group = first_group; done < count; done += size, ++group) {
      table.set_group(group, {matrix, math::min(count - done, size)});
    }
  }
  if (blockIdx.x == 0) {
    for (u32 group = all_groups + threadIdx.x; group < max_groups; group += THREADS) table.set_group(group, {});
  }
  __syncthreads();

  if (own_row >= rows) return;
  const u32 rank = tallies[own_matrix].before + rank_in_block;
  const u32 size = even_group_size(rows_of(own_matrix), limit, step);
  table.rows(first_groups[own_matrix] + rank / size)[rank % size] = own_row;
}
