// simdgroup_matrix. Kernels index thread_elements() by hand, so each lane holds the two cells that it does on a Mac.
#include "metal/simd.cuh"

namespace msl::metal {
namespace inner {

DEVICE u32 matrix_row() { return lane() / 16 * 4 + lane() / 2 % 4; }
DEVICE u32 matrix_column() { return lane() / 8 % 2 * 4 + lane() % 2 * 2; }
DEVICE u32 matrix_lane(u32 row, u32 column) { return row / 4 * 16 + row % 4 * 2 + column / 4 * 8 + column / 2 % 2; }

DEVICE ulong matrix_offset(int cell, ulong stride, ulong2 origin, bool transposed) {
  const u32 row = matrix_row(), column = matrix_column() + cell;
  return (origin.y + (transposed ? column : row)) * stride + origin.x + (transposed ? row : column);
}

}  // namespace inner

template <class T, int COLUMNS, int ROWS = COLUMNS> struct simdgroup_matrix {
  static_assert(COLUMNS == 8 && ROWS == 8, "simdgroup_matrix is 8 by 8");
  vec<T, 2> cells;

  simdgroup_matrix() = default;
  template <class U, enable_if_t<inner::is_number<U>, int> = 0> DEVICE simdgroup_matrix(U diagonal) {
    UNROLL for (int i = 0; i < 2; ++i)
      cells[i] = inner::matrix_row() == inner::matrix_column() + i ? T(diagonal) : T(0);
  }
  DEVICE vec<T, 2>& thread_elements() { return cells; }
  DEVICE const vec<T, 2>& thread_elements() const { return cells; }
};
using simdgroup_float8x8 = simdgroup_matrix<float, 8>;
using simdgroup_half8x8 = simdgroup_matrix<half, 8>;
using simdgroup_bfloat8x8 = simdgroup_matrix<bfloat, 8>;

template <class T, int COLUMNS = 8, int ROWS = COLUMNS> DEVICE auto make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, COLUMNS, ROWS> matrix;
  matrix.cells = value;
  return matrix;
}

// Metal requires the whole SIMD group at each of these. Loads and stores order memory as its lockstep does.
template <class T>
DEVICE void simdgroup_load(simdgroup_matrix<T, 8>& to, const T* from, ulong stride = 8, ulong2 origin = 0,
                           bool transposed = false) {
  __syncwarp(ALL_LANES);
  UNROLL for (int i = 0; i < 2; ++i) to.cells[i] = from[inner::matrix_offset(i, stride, origin, transposed)];
  __syncwarp(ALL_LANES);
}

template <class T>
DEVICE void simdgroup_store(simdgroup_matrix<T, 8> from, T* to, ulong stride = 8, ulong2 origin = 0,
                            bool transposed = false) {
  __syncwarp(ALL_LANES);
  UNROLL for (int i = 0; i < 2; ++i) to[inner::matrix_offset(i, stride, origin, transposed)] = from.cells[i];
  __syncwarp(ALL_LANES);
}

template <class D, class A, class B, class C>
DEVICE void simdgroup_multiply_accumulate(simdgroup_matrix<D, 8>& d, simdgroup_matrix<A, 8> a, simdgroup_matrix<B, 8> b,
                                          simdgroup_matrix<C, 8> c) {
  float2 sum(c.cells);
  UNROLL for (int k = 0; k < 8; k += 2) {
    const auto left = inner::shuffle(ALL_LANES, a.cells, inner::matrix_lane(inner::matrix_row(), k));
    UNROLL for (int i = 0; i < 2; ++i) {
      const auto right = inner::shuffle(ALL_LANES, b.cells, inner::matrix_lane(k + i, inner::matrix_column()));
      sum = fma(float2(right), float(left[i]), sum);
    }
  }
  d.cells = vec<D, 2>(sum);
}

template <class D, class A, class B>
DEVICE void simdgroup_multiply(simdgroup_matrix<D, 8>& d, simdgroup_matrix<A, 8> a, simdgroup_matrix<B, 8> b) {
  simdgroup_multiply_accumulate(d, a, b, simdgroup_float8x8(0));
}

}  // namespace msl::metal
