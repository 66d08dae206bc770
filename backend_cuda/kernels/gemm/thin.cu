// x @ w.T for small unquantized matrices, such as LoRA's factors and routers. Operands go straight from global memory
// to the tensor cores.
//
// A warp multiplies SIDE rows of x by SIDE rows of one matrix. K_WARPS warps share such a tile and divide K, and the
// block's other warps take the next columns.
//
// Parameters: the types X, H and OUT of x, the weights and out; K, a multiple of 8; X_PITCH and OUT_PITCH; THREADS;
// K_WARPS; WEIGHT_PARAMETERS; and MATRICES, a list of `Matrix`.
// If OUT is H, x is rounded to H. Otherwise X and OUT are float, H is bf16, and x is the exact sum of three bf16 parts.
#include "types.cuh"

constexpr u32 SIDE = 32, WARPS = THREADS / 32, BLOCK_COLUMNS = SIDE * WARPS / K_WARPS;
constexpr u32 STEP = 32;  // Of K. A lane takes eight neighbours of both operands, so their order does not matter.

constexpr u32 PARTS = same<OUT, H> ? 1 : 3;

struct Matrix {
  const H* weights;
  u32 width, x_column, out_column;
};

// A lane has, of four rows eight apart, the eight columns from 8 (lane % 4) on.
using Sums = float[2][4][4];
DEVICE float& sum_at(Sums& sums, u32 row, u32 column) { return sums[row / 2][column / 2][row % 2 * 2 + column % 2]; }

template <class T> DEVICE Vector<T, 8> load_if(bool exists, const T* from) {
  return exists ? *reinterpret_cast<const Vector<T, 8>*>(from) : Vector<T, 8>{};
}

// Round the values to H, and leave in them what that loses.
DEVICE Words4 take_part(Vector<X, 8>& values) {
  if constexpr (same<X, H>) return reinterpret_cast<const Words4&>(values);
  Words4 part;
  UNROLL for (u32 i = 0; i < 4; ++i) part.at[i] = round_pair<H>(values.at[2 * i], values.at[2 * i + 1]);
  if constexpr (PARTS > 1) {
    UNROLL for (u32 i = 0; i < 8; ++i) values.at[i] = values.at[i] - from_bits<H>(part.at[i / 2] >> i % 2 * 16);
  }
  return part;
}

DEVICE void multiply(Sums& sums, const X* x, u32 rows, const H* weights, u32 columns) {
  const u32 quad = threadIdx.x % 32 / 4;
  _Pragma("unroll 4") for (u32 first = 0; first < K; first += STEP * K_WARPS) {
    const u32 k = first + threadIdx.x / 32 % K_WARPS * STEP + threadIdx.x % 4 * 8;
    Vector<X, 8> left[4];
    Words4 right[4];
    UNROLL for (u32 i = 0; i < 4; ++i) {
      const u32 row = 8 * i + quad;
      const u32 column = quad / 2 * 8 + 2 * i + quad % 2;  // This order leaves each lane neighbouring sums.
      left[i] = load_if(row < rows && k < K, x + row * X_PITCH + k);
      right[i] = column < columns && k < K ? *reinterpret_cast<const Words4*>(weights + column * K + k) : Words4{};
    }
    UNROLL for (u32 turn = 0; turn < 2 * PARTS; ++turn) {
      const u32 i = turn % 2;
      const Words4 upper = take_part(left[2 * i]), lower = take_part(left[2 * i + 1]);
      UNROLL for (u32 word = 0; word < 4; word += 2) {
        const u32 a[4] = {upper.at[word], lower.at[word], upper.at[word + 1], lower.at[word + 1]};
        UNROLL for (u32 j = 0; j < 4; ++j) mma<H>(sums[i][j], a, right[j].at[word], right[j].at[word + 1]);
      }
    }
  }
}

// Leave the block's totals in its first warp.
DEVICE void add_across_warps(Sums& sums) {
  __shared__ float parts[WARPS - 1][SIDE][32];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (warp > 0) {
    UNROLL for (u32 i = 0; i < SIDE; ++i) parts[warp - 1][i][lane] = sum_at(sums, i / 8, i % 8);
  }
  __syncthreads();
  if (warp > 0) return;
  UNROLL for (const auto& part : parts) {
    UNROLL for (u32 i = 0; i < SIDE; ++i) sum_at(sums, i / 8, i % 8) += part[i][lane];
  }
}

// There are integers[0] rows. In out, each matrix has room for a multiple of 8 columns.
extern "C" __global__ void __launch_bounds__(THREADS, K_WARPS > 1 ? 1 : 3)
    KERNEL(const u32* __restrict__ integers, const X* __restrict__ x, WEIGHT_PARAMETERS, OUT* __restrict__ out) {
  static_assert(K_WARPS == 1 || K_WARPS == WARPS);
  const u32 first_row = blockIdx.x * SIDE;
  const int rows = integers[0] - first_row;
  follow_earlier_kernels();
  if (rows <= 0) return;

  const Matrix matrices[] = {MATRICES};
  Matrix matrix = matrices[0];
  u32 column = blockIdx.y * BLOCK_COLUMNS;
  UNROLL for (u32 i = 1; i < sizeof(matrices) / sizeof(Matrix); ++i) {
    if (column < matrix.width) break;
    column -= ceil_div(matrix.width, BLOCK_COLUMNS) * BLOCK_COLUMNS;
    matrix = matrices[i];
  }
  column += threadIdx.x / 32 / K_WARPS * SIDE;
  if (column >= matrix.width) return;

  Sums sums = {};
  x += u64(first_row) * X_PITCH + matrix.x_column;
  multiply(sums, x, rows, matrix.weights + u64(column) * K, matrix.width - column);
  if constexpr (K_WARPS > 1) add_across_warps(sums);

  column += threadIdx.x % 4 * 8;
  if (threadIdx.x / 32 % K_WARPS > 0 || column >= matrix.width) return;
  UNROLL for (u32 i = 0; i < 4; ++i) {
    const u32 row = 8 * i + threadIdx.x % 32 / 4;
    Words4* to = reinterpret_cast<Words4*>(out + u64(first_row + row) * OUT_PITCH + matrix.out_column + column);
    UNROLL for (u32 vector = 0; vector < sizeof(OUT) / 2; ++vector) {
      Words4 words;
      UNROLL for (u32 j = 0; j < 4; ++j) {
        const auto sum = [&](u32 column) { return sum_at(sums, i, column); };
        words.at[j] = PARTS > 1 ? __float_as_uint(sum(4 * vector + j)) : round_pair<H>(sum(2 * j), sum(2 * j + 1));
      }
      store_if(row < rows, to + vector, words);
    }
  }
}
