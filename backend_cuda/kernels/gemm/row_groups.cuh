// A group is some rows of x that use one matrix, and that one tile holds.
#include "scalars.cuh"

// The rows are listed in a table, from `start` on. Groups past the last have no rows.
struct alignas(16) RowGroup {
  u32 matrix, start, rows;
};

// Cut `rows` into the fewest groups of at most `limit`, and return their size, a multiple of `step`. The sizes are even,
// because a group of a few rows takes nearly as long as one that is half full.
DEVICE u32 even_group_size(u32 rows, u32 limit, u32 step) {
  const u32 groups = math::max(ceil_div(rows, limit), 1u);
  return ceil_div(ceil_div(rows, groups), step) * step;
}
