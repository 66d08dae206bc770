// The rows of x that one block multiplies, which all use the same matrix.
#include "gemm/product.cuh"

// With `routed` blocks, items have one row each and route.cu has grouped them. Otherwise a block takes part of an item.
template <int TOKENS> struct Share {
  const u32* order = nullptr;
  Selector left;
  u32 matrix = 0, x_start = 0, out_start = 0;
  int tokens = 0;  // None for a surplus block.

  DEVICE Share(Selector left, Selector right, const u32* by_matrix, const Words4* groups, int items, int m, int routed)
      : left(left) {
    const u32 item = row_block() / ceil_div(m, TOKENS), start = row_block() % ceil_div(m, TOKENS) * TOKENS;
    if (row_block() < routed) {
      const Words4 group = groups[row_block()];
      matrix = group.at[0], order = by_matrix + group.at[1], tokens = group.at[2];
    } else if (!routed && item < items) {
      matrix = right(item), tokens = math::min(m - int(start), TOKENS);
      x_start = left(item) * m + start, out_start = item * m + start;
    }
  }

  DEVICE u32 out_row(int token) const { return order ? order[token] : out_start + token; }
  // Tokens past the last repeat it, so that no load needs a branch.
  DEVICE u32 x_row(int token) const {
    token = math::min(token, tokens - 1);
    return order ? left(order[token]) : x_start + token;
  }
};
