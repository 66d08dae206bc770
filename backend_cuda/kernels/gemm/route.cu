// Group rows by the matrix that they use. `sorted_indices` is only a hint, so nothing relies on it.
//
// It makes a RoutingTable. A block places one row for each thread. It counts all the routes itself, which is quicker
// than waiting for other blocks. The order within a matrix may vary, but no row's result depends on its place in a
// tile. Parameters: MAX_THREADS; LIMIT and STEP, as `even_group_size` takes them.
#include "gemm/row_groups.cuh"
#include "types.cuh"

// How many rows use a matrix: before this block's, among them, and after them.
struct alignas(16) Tally {
  u32 before, own, after;
  u32 first_group;

  DEVICE u32 rows() const { return before + own + after; }
};

// Count the routes from `first` up to `end`, which belong to other blocks. A spare tally saves a branch for each.
DEVICE void count_others(const u32* routes, u32 first, u32 end, u32 last_matrix, Tally* tallies, u32 Tally::*count) {
  constexpr u32 BATCH = 8;  // Loads in flight.
  _Pragma("unroll 1") for (u32 row = first + threadIdx.x; row < end; row += BATCH * blockDim.x) {
    u32 matrices[BATCH];
    UNROLL for (u32 i = 0; i < BATCH; ++i) matrices[i] = routes[math::min(row + i * blockDim.x, end - 1)];
    UNROLL for (u32 i = 0; i < BATCH; ++i) {
      const bool inside = row + i * blockDim.x < end;
      const u32 matrix = inside ? math::min(matrices[i], last_matrix) : last_matrix + 1;
      atomicAdd(&(tallies[matrix].*count), 1u);
    }
  }
}

// Return the sum of `value` over this lane and those before it.
DEVICE u32 warp_scan(u32 value) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const u32 other = __shfl_sync(ALL_LANES, value, (lane - step) & 31);
    if (lane >= step) value += other;
  }
  return value;
}

// One warp numbers the groups in the order of their matrices, and returns how many there are.
DEVICE u32 number_groups(Tally* tallies, u32 matrices) {
  u32 total = 0;
  _Pragma("unroll 4") for (u32 first = 0; first < matrices; first += 32) {
    const u32 matrix = first + threadIdx.x;
    const u32 groups = matrix < matrices ? ceil_div(tallies[matrix].rows(), u32(LIMIT)) : 0;
    const u32 through = warp_scan(groups);
    if (matrix < matrices) tallies[matrix].first_group = total + through - groups;
    total += __shfl_sync(ALL_LANES, through, 31);
  }
  return total;
}

// There are `per_token` rows for each of integers[0] tokens, or `max_rows` if `per_token` is 0.
extern "C" __global__ void __launch_bounds__(MAX_THREADS)
    KERNEL(const u32* __restrict__ routes, const u32* __restrict__ integers, u32* words, int per_token, int max_rows,
           int matrices, int max_groups) {
  __shared__ u32 used_groups;
  Tally* tallies = reinterpret_cast<Tally*>(shared_bytes());
  const RoutingTable<u32> table{words, u32(max_groups), LIMIT};

  const u32 first_row = blockIdx.x * blockDim.x, row = first_row + threadIdx.x;
  const u32 rows = per_token ? math::min(integers[0] * per_token, u32(max_rows)) : max_rows;
  follow_earlier_kernels();
  const u32 route = routes[math::min(row, max_rows - 1u)];
  _Pragma("unroll 1") for (u32 i = threadIdx.x; i < matrices; i += blockDim.x) tallies[i] = {};
  __syncthreads();
  if (blockIdx.x > 0 && first_row >= rows) return;

  count_others(routes, 0, first_row, matrices - 1, tallies, &Tally::before);
  count_others(routes, first_row + blockDim.x, rows, matrices - 1, tallies, &Tally::after);
  Tally& tally = tallies[math::min(route, matrices - 1u)];
  const u32 rank_in_block = row < rows ? atomicAdd(&tally.own, 1u) : 0;
  __syncthreads();
  if (threadIdx.x < 32) {
    const u32 total = number_groups(tallies, matrices);
    if (threadIdx.x == 0) used_groups = total;
  }
  __syncthreads();

  if (row < rows) {
    const u32 rank = tally.before + rank_in_block;
    const u32 size = even_group_size(tally.rows(), LIMIT, STEP);
    const u32 group = tally.first_group + rank / size;
    table.rows(group)[rank % size] = row;
    if (rank % size == 0) table.set_group(group, {u32(&tally - tallies), math::min(tally.rows() - rank, size)});
  }
  if (blockIdx.x > 0) return;
  _Pragma("unroll 1") for (u32 group = used_groups + threadIdx.x; group < max_groups; group += blockDim.x) {
    table.set_group(group, {});
  }
}
