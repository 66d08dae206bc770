// A group is some rows of x that use one matrix, and that one tile holds.
#include "scalars.cuh"

struct alignas(8) RowGroup {
  u32 matrix, size;
};

// What route.cu makes: `max_groups` of RowGroup, of which those past the last are empty, and then a list of each one's
// rows. Every list has room for `limit`, so a reader needs no group to find its list.
template <class Word> struct RoutingTable {
  Word* words;
  u32 max_groups, limit;

  DEVICE RowGroup group(u32 number) const { return reinterpret_cast<const RowGroup*>(words)[number]; }
  DEVICE void set_group(u32 number, RowGroup group) const { reinterpret_cast<RowGroup*>(words)[number] = group; }
  DEVICE Word* rows(u32 number) const { return words + 2 * max_groups + number * limit; }
};

// Cut `rows` into the fewest groups of at most `limit`, and return their size, a multiple of `step`. The sizes are even,
// because a group of a few rows takes nearly as long as one that is half full.
DEVICE u32 even_group_size(u32 rows, u32 limit, u32 step) {
  const u32 groups = math::max(ceil_div(rows, limit), 1u);
  return ceil_div(ceil_div(rows, groups), step) * step;
}
