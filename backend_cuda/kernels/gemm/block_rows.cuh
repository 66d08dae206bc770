// The rows of x that one block multiplies, which all use the same matrix.
#include "gemm/product.cuh"
#include "gemm/row_groups.cuh"

// If there are `max_groups`, items have one row each and route.cu has made the `table`. Otherwise a block takes up to
// TOKENS rows of one item.
template <int TOKENS> struct BlockRows {
  const u32* listed = nullptr;
  Selector left;
  u32 matrix = 0, x_start = 0, out_start = 0;
  int tokens = 0;  // None for a surplus block.

  DEVICE BlockRows(Selector left, Selector right, const u32* table, int items, int m, int max_groups) : left(left) {
    if (max_groups) {
      if (row_block() >= max_groups) return;
      const RoutingTable<const u32> routing{table, u32(max_groups), TOKENS};
      const RowGroup group = routing.group(row_block());
      matrix = group.matrix;
      tokens = group.size;
      listed = routing.rows(row_block());
      return;
    }
    const u32 blocks_per_item = ceil_div(m, TOKENS);
    const u32 item = row_block() / blocks_per_item;
    const u32 start = row_block() % blocks_per_item * TOKENS;
    if (item >= items) return;
    matrix = right(item);
    tokens = math::min(m - int(start), TOKENS);
    x_start = left(item) * m + start;
    out_start = item * m + start;
  }

  DEVICE u32 out_row(int token) const { return listed ? listed[token] : out_start + token; }

  // Tokens past the last repeat it, so that no load needs a branch.
  DEVICE u32 x_row(int token) const {
    token = math::min(token, tokens - 1);
    return listed ? left(listed[token]) : x_start + token;
  }
};
