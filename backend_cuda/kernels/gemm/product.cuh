// What the kernels for out[item] = x[lhs[item]] @ w[rhs[item]] have in common. Each item has m rows.
//
// Parameters: FORMAT; X and OUT, the types of x and out; HI_LO_PARTS, 0 for plain x, else the parts of a row
// from split.cu; PER_TOKEN.
#include "formats.cuh"

using Format = FORMAT;
constexpr int COLUMNS_PER_ROW = math::max(HI_LO_PARTS, 1);

// Which matrix of a stack an item uses: from a table if `repeat` is 0, else by broadcasting.
struct Selector {
  const u32* table;
  u32 repeat, count;
  DEVICE u32 operator()(u32 item) const {
    if (count == 1) return 0;
    return repeat ? item / repeat % count : math::min(table[item], count - 1);
  }
};

// MLX spends time on each input, so a launch has only the OPTIONAL_INPUTS that it needs. They hide these.
constexpr const u32 *lhs = nullptr, *rhs = nullptr, *routing_table = nullptr;
constexpr const int* integers = nullptr;  // In a compiled prompt, m is PER_TOKEN times the first of these.
constexpr const float *row_scales = nullptr, *global_scales = nullptr;
#define PRODUCT_INPUTS const X *x, const u32 *codes, const Format::Scale *scales, const Format::Scale *biases OPTIONAL_INPUTS
#define PRODUCT_SCALARS \
  int items, int m, int n, int lhs_repeat, int lhs_count, int rhs_repeat, int rhs_count, int globally_scaled
#define PRODUCT_SELECTORS                                        \
  if constexpr (PER_TOKEN > 0) {                                 \
    if (!routing_table) m = PER_TOKEN * integers[0];             \
    follow_earlier_kernels();                                    \
  }                                                              \
  const Selector left{lhs, u32(lhs_repeat), u32(lhs_count)};     \
  const Selector right{rhs, u32(rhs_repeat), u32(rhs_count)};    \
  const auto output_scale = [&](u64 x_row, u32 matrix) {         \
    const float of_row = HI_LO_PARTS ? row_scales[x_row] : 1.0f; \
    if (Format::GROUP != 16 || !globally_scaled) return of_row;  \
    return of_row * tensor_scale(global_scales[matrix]);         \
  }

// Blocks along x take the output's columns. Its rows are spread over y and z, which hold only 65,535 each.
DEVICE u32 row_block() { return blockIdx.z * gridDim.y + blockIdx.y; }

// The rare, slow path for a view of x or w that starts between two vector boundaries: one output of x @ w.T.
__device__ __noinline__ float unaligned_dot(const X* x, Weights<Format> w) {
  float sum = 0;
  for (int unit = 0; unit < w.width / 8; ++unit) {
    const auto values = w.dequantize(unit);
    float part = 0;
    UNROLL for (int column = 0; column < COLUMNS_PER_ROW; ++column) {
      UNROLL for (int i = 0; i < 8; ++i) part += values.at[i] * x[column * w.width + 8 * unit + i];
    }
    sum += part;
  }
  return sum;
}
