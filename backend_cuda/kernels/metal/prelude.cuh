// All that a Metal kernel can assume in MLX: Metal's library, and the helpers that MLX puts before the user's text.
#include "metal/atomics.cuh"
#include "metal/constants.cuh"
#include "metal/grid.cuh"
#include "metal/matrices.cuh"

#undef DEVICE
#undef UNROLL
#define MLX_MTL_PRAGMA_UNROLL _Pragma("unroll")

namespace msl {

using namespace metal;
using float16_t = half;
using bfloat16_t = bfloat;

constexpr u16 bfloat16_to_uint16(bfloat value) { return value.bits; }
constexpr bfloat uint16_to_bfloat16(u16 bits) { return as_type<bfloat>(bits); }

template <class T> struct Limits {
  static constexpr T finite_max = numeric_limits<T>::max(), finite_min = numeric_limits<T>::lowest();
  static constexpr T max = is_floating_point_v<T> ? numeric_limits<T>::infinity() : finite_max;
  static constexpr T min = is_floating_point_v<T> ? T(-numeric_limits<T>::infinity()) : finite_min;
};

template <bool C, class A, class B> struct ConditionalType : conditional<C, A, B> {};
template <class T, class U> constexpr T ceildiv(T a, U b) { return (a + b - 1) / b; }

template <class Index = long> Index elem_to_loc(Index element, const int* shape, const long* strides, int ndim) {
  Index offset = 0;
  for (int axis = ndim; axis-- && element > 0; element /= shape[axis])
    offset += element % shape[axis] * Index(strides[axis]);
  return offset;
}
template <class Index = long> Index elem_to_loc_1(uint at, long stride) { return at * Index(stride); }
template <class Index = long> Index elem_to_loc_2(uint2 at, const long* strides) {
  return at.y * Index(strides[0]) + at.x * Index(strides[1]);
}
template <class Index = long> Index elem_to_loc_3(uint3 at, const long* strides) {
  return at.z * Index(strides[0]) + elem_to_loc_2<Index>({at.x, at.y}, strides + 1);
}
template <class Index = long> Index elem_to_loc(uint3 at, const int* shape, const long* strides, int ndim) {
  return elem_to_loc<Index>(Index(at.z), shape, strides, ndim - 2) +
         elem_to_loc_2<Index>({at.x, at.y}, strides + ndim - 2);
}

struct complex64_t {
  float real, imag;
  complex64_t() = default;
  constexpr complex64_t(float real, float imag = 0) : real(real), imag(imag) {}

  using Z = complex64_t;
  friend constexpr bool operator==(Z a, Z b) { return a.real == b.real && a.imag == b.imag; }
  friend constexpr Z operator-(Z a) { return {-a.real, -a.imag}; }
  friend constexpr Z operator+(Z a, Z b) { return {a.real + b.real, a.imag + b.imag}; }
  friend constexpr Z operator-(Z a, Z b) { return a + -b; }
  friend constexpr Z operator*(Z a, Z b) {
    return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  }
  friend constexpr Z operator/(Z a, Z b) {
    const Z product = a * Z(b.real, -b.imag);
    const float norm = b.real * b.real + b.imag * b.imag;
    return {product.real / norm, product.imag / norm};
  }
  constexpr Z& operator+=(Z b) { return *this = *this + b; }
};

}  // namespace msl
