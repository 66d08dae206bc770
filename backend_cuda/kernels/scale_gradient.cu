// The gradients of a gathered affine product for its scales and biases. Plain float32 arithmetic, in a fixed order.
//
// A matrix's gradient is the sum of down.T @ across over the items that use it. A block sums one TILE x TILE tile of
// it in registers and reduces each group there, so no dense matrix is stored. `order` lists the items by matrix, and
// each has m rows. Parameters: FORMAT; DOWN and ACROSS, the operands' types; TILE.
#include "formats.cuh"
#include "reduce.cuh"

using Format = FORMAT;
constexpr int SIDE = TILE / 8, THREADS = SIDE * SIDE, LANES = Format::GROUP / 8;
static_assert(SIDE % LANES == 0 && 32 % SIDE == 0, "a group must lie within one warp");

// The place in `order` of the first item whose matrix is `matrix` or a later one.
DEVICE u32 first_of(u32 matrix, const u32* matrices, const u32* order, u32 items) {
  u32 low = 0, high = items;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (matrices[order[middle]] < matrix) low = middle + 1; else high = middle;
  }
  return low;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    KERNEL(const DOWN* __restrict__ down, const u32* down_items, const ACROSS* __restrict__ across,
           const u32* across_items, const u32* codes, const u32* matrices, const u32* order, Format::Scale* d_scales,
           Format::Scale* d_biases, int items, int m, int count, int rows, int width) {
  __shared__ Vector<float, 8> staged[2][SIDE][SIDE];
  const u32 matrix = blockIdx.z * gridDim.y + blockIdx.y, columns = ceil_div(width, TILE);
  if (matrix >= count) return;
  const int top = blockIdx.x / columns * TILE, left = blockIdx.x % columns * TILE;
  const int y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;
  const u32 first = first_of(matrix, matrices, order, items);
  const u32 steps = (first_of(matrix + 1, matrices, order, items) - first) * m;

  float sums[8][8] = {};
  _Pragma("unroll 1") for (u32 start = 0; start < steps; start += SIDE) {
    const u32 step = math::min(start + y, steps - 1), item = order[first + step / m];
    const DOWN* a = down + (u64(down_items[item]) * m + step % m) * rows + top;
    const ACROSS* b = across + (u64(across_items[item]) * m + step % m) * width + left;
    UNROLL for (int i = 0; i < 8; ++i) {
      const int at = SIDE * i + x;
      staged[0][y][at / 8].at[at % 8] = start + y < steps && top + at < rows ? float(a[at]) : 0.0f;
      staged[1][y][at / 8].at[at % 8] = start + y < steps && left + at < width ? float(b[at]) : 0.0f;
    }
    __syncthreads();
    _Pragma("unroll 4") for (int j = 0; j < SIDE; ++j) {
      const Vector<float, 8> p = staged[0][j][y], q = staged[1][j][x];
      UNROLL for (int i = 0; i < 64; ++i) sums[i / 8][i % 8] = fmaf(p.at[i / 8], q.at[i % 8], sums[i / 8][i % 8]);
    }
    __syncthreads();
  }

  const int unit = math::min(left / 8 + x, width / 8 - 1);
  UNROLL for (int i = 0; i < 8; ++i) {
    const u64 row = u64(matrix) * rows + math::min(top + 8 * y + i, rows - 1);
    const u32* words = codes + row * (width / 32 * Format::BITS);
    const auto values = dequantize_unit<Format>(read_unit<Format::BITS>(words, unit), 1.0f, 0.0f);
    float scale = 0, bias = 0;
    UNROLL for (int j = 0; j < 8; ++j) scale = fmaf(sums[i][j], values.at[j], scale), bias += sums[i][j];
    scale = warp_reduce<LANES>(scale, Sum{}), bias = warp_reduce<LANES>(bias, Sum{});
    if (x % LANES == 0 && top + 8 * y + i < rows && left + 8 * x < width) {
      const u64 group = row * (width / Format::GROUP) + unit / LANES;
      d_scales[group] = scale, d_biases[group] = bias;
    }
  }
}
