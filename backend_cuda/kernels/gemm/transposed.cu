// x @ w for many rows of x and weights that are quantized along the output: the gradient of routed experts.
//
// A warp makes COLUMNS tokens x 64 outputs on tensor cores, with no shared memory. Lane (g, t) decodes unit g of rows
// 8t to 8t + 7 of every 32, and pairs neighbouring rows. As in warp_tile.cuh, x is read in the same order.
// Parameters: those of product.cuh; K, the length of a row of w, which is n here; COLUMNS, WARPS and BLOCKS.
#include "gemm/block_rows.cuh"

constexpr int RUNS = COLUMNS / 8;

// A lane's unit in each of eight rows, as stored.
struct Units {
  u64 codes[8];
  Format::Scale scales[8], biases[8] = {};

  DEVICE void fetch(const Weights<Format>& w, int unit) {
    const int group = unit / (Format::GROUP / 8);
    UNROLL for (int r = 0; r < 8; ++r) {
      const auto row = w.from_row(r);
      codes[r] = read_unit<Format::BITS>(row.codes, unit);
      scales[r] = row.scales[group];
      if constexpr (Format::BIASED) biases[r] = row.biases[group];
    }
  }

  // a[half][tile] is the MMA's A for rows 4 half to 4 half + 3, and for outputs 2 tile and 2 tile + 1 of each unit.
  DEVICE void decode(u32 (&a)[2][4][4]) const {
    UNROLL for (int r = 0; r < 8; r += 2) {
      u32 even[4], odd[4];
      Format::codes<X>(codes[r], even);
      Format::codes<X>(codes[r + 1], odd);
      const u32 scale = X(Format::scale(scales[r])).bits | u32(X(Format::scale(scales[r + 1])).bits) << 16;
      const u32 bias = X(float(biases[r])).bits | u32(X(float(biases[r + 1])).bits) << 16;
      UNROLL for (int i = 0; i < 8; ++i) {
        const u32 pair = __byte_perm(even[i / 2], odd[i / 2], i % 2 ? 0x7632 : 0x5410);
        a[r / 4][i / 2][r % 4 + i % 2] = pair_fma<X>(pair, scale, bias);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
    KERNEL(PRODUCT_INPUTS, OUT* out, PRODUCT_SCALARS, int max_groups, int k) {
  PRODUCT_SELECTORS;
  const BlockRows<COLUMNS> block(left, right, routing_table, items, m, max_groups);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, first = 8 * (blockIdx.x * WARPS + threadIdx.x / 32);
  if (!block.tokens || first >= K / 8) return;
  const int unit = math::min(first + g, K / 8 - 1);
  const auto w = Weights<Format>{codes, scales, biases, K}.from_row(u64(block.matrix) * k + 8 * t);
  Units next;
  next.fetch(w, unit);
  u32 x_rows[RUNS];
  UNROLL for (int j = 0; j < RUNS; ++j) x_rows[j] = block.x_row(8 * j + g);

  float sums[RUNS][4][4] = {};
  _Pragma("unroll 1") for (int at = 0; at < k; at += 32) {
    const auto from = [&](int j) { return row_address(x + at + 8 * t, x_rows[j], k * sizeof(X)); };
    Words4 b[RUNS];
    if (is_aligned(x, 16)) {
      UNROLL for (int j = 0; j < RUNS; ++j) b[j] = *static_cast<const Words4*>(from(j));
    } else {
      UNROLL for (int i = 0; i < 4 * RUNS; ++i) {
        const u16* pair = static_cast<const u16*>(from(i / 4)) + i % 4 * 2;
        b[i / 4].at[i % 4] = pair[0] | u32(pair[1]) << 16;
      }
    }
    u32 a[2][4][4];
    next.decode(a);
    if (at + 32 < k) next.fetch(w.from_row(at + 32), unit);
    UNROLL for (int j = 0; j < RUNS; ++j) {
      if (8 * j >= block.tokens) break;
      UNROLL for (int i = 0; i < 8; ++i) mma<X>(sums[j][i % 4], a[i / 4][i % 4], b[j].at[i / 4 * 2], b[j].at[i / 4 * 2 + 1]);
    }
  }

  const float scale = output_scale(0, block.matrix);
  UNROLL for (int c = 0; c < 2 * RUNS; ++c) {
    const int token = c / 2 * 8 + 2 * t + c % 2;
    if (token >= block.tokens || unit != first + g) break;
    Vector<OUT, 8> values;
    UNROLL for (int i = 0; i < 8; ++i) values.at[i] = sums[c / 2][i / 2][i % 2 * 2 + c % 2] * scale;
    reinterpret_cast<Vector<OUT, 8>*>(out + u64(block.out_row(token)) * K)[unit] = values;
  }
}
