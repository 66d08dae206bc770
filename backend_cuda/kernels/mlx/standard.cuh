// The little of libcu++ and cooperative groups that MLX's elementwise and indexing kernels use. NVRTC takes over a
// second to parse the real ones.
//
// Each function gives what the real one gives. What is missing is a compile error, and MLX then compiles as usual.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
using uintptr_t = uint64_t;

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

namespace cuda::std {

struct true_type { static constexpr bool value = true; };
struct false_type { static constexpr bool value = false; };
template <bool, class T> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool ENABLED, class T = void> using enable_if_t = typename enable_if<ENABLED, T>::type;

template <class A, class B> constexpr bool is_same_v = false;
template <class A> constexpr bool is_same_v<A, A> = true;
template <class T, class... Types> constexpr bool is_one_of = (is_same_v<T, Types> || ...);
template <class T> constexpr bool is_unsigned_v = is_one_of<T, bool, uint8_t, uint16_t, uint32_t, uint64_t, unsigned long>;
template <class T> constexpr bool is_signed_v = is_one_of<T, int8_t, int16_t, int32_t, int64_t, long, float, double>;
template <class T> constexpr bool is_arithmetic_v = is_signed_v<T> || is_unsigned_v<T>;
template <class T> constexpr bool is_integral_v = is_arithmetic_v<T> && !is_one_of<T, float, double>;
template <class T> using if_float = enable_if_t<is_one_of<T, float, __half, __nv_bfloat16>, T>;

template <class T> struct numeric_limits {
  static if_float<T> infinity() { return INFINITY; }
  static if_float<T> quiet_NaN() { return NAN; }
};

template <class T, size_t N> struct array {
  T values[N ? N : 1];
  const T* data() const { return values; }
  const T& operator[](size_t i) const { return values[i]; }
};

template <class... T> struct tuple;
template <class A, class B> struct tuple<A, B> { A first; B second; };
template <class A, class B, class C> struct tuple<A, B, C> { A first; B second; C third; };
template <class... T> tuple<T...> make_tuple(T... values) { return {values...}; }

// Enough for MLX's headers to parse. No kernel of complex numbers is compiled against this.
template <class T> struct complex { T real, imag; };
template <class T> complex<T> operator+(complex<T>, complex<T>);
template <class T> complex<T> conj(complex<T>);

template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isfinite(T);
template <class T> enable_if_t<is_integral_v<T>, T> abs(T x) { return x < 0 ? -x : x; }
template <class T> if_float<T> abs(T x) {
  if constexpr (is_same_v<T, float>) return ::fabsf(x); else return ::__habs(x);
}

#define THROUGH_FLOAT(name) \
  template <class T, class... Rest> if_float<T> name(T x, Rest... rest) { return ::name##f(float(x), float(rest)...); }
THROUGH_FLOAT(acos) THROUGH_FLOAT(acosh) THROUGH_FLOAT(asin) THROUGH_FLOAT(asinh) THROUGH_FLOAT(atan)
THROUGH_FLOAT(atan2) THROUGH_FLOAT(atanh) THROUGH_FLOAT(cosh) THROUGH_FLOAT(expm1) THROUGH_FLOAT(fmod)
THROUGH_FLOAT(log1p) THROUGH_FLOAT(pow) THROUGH_FLOAT(sinh) THROUGH_FLOAT(tan) THROUGH_FLOAT(tanh)
#undef THROUGH_FLOAT

#define IN_OWN_PRECISION(name)                                                           \
  template <class T> if_float<T> name(T x) {                                             \
    if constexpr (is_same_v<T, float>) return ::name##f(x); else return ::h##name(x);    \
  }
IN_OWN_PRECISION(ceil) IN_OWN_PRECISION(cos) IN_OWN_PRECISION(exp) IN_OWN_PRECISION(floor) IN_OWN_PRECISION(log)
IN_OWN_PRECISION(log10) IN_OWN_PRECISION(log2) IN_OWN_PRECISION(rint) IN_OWN_PRECISION(sin) IN_OWN_PRECISION(sqrt)
#undef IN_OWN_PRECISION

}  // namespace cuda::std

namespace cuda {

constexpr int thread_scope_device = 1;

// Relaxed, since a scatter's threads publish nothing else to each other.
template <class T, int SCOPE> struct atomic_ref {
  T& place;
  explicit atomic_ref(T& place) : place(place) {}
  T load() const { return place; }
  void operator+=(T value) const {
    if constexpr (std::is_same_v<T, int64_t>) {
      atomicAdd(reinterpret_cast<uint64_t*>(&place), uint64_t(value));
    } else {
      atomicAdd(&place, value);
    }
  }
  void fetch_max(T value) const { atomicMax(&place, value); }
  void fetch_min(T value) const { atomicMin(&place, value); }
  bool compare_exchange_strong(T& expected, T wanted) const {
    if constexpr (sizeof(T) == 2) return exchange<uint16_t>(expected, wanted);
    else if constexpr (sizeof(T) == 4) return exchange<uint32_t>(expected, wanted);
    else return exchange<uint64_t>(expected, wanted);
  }
  template <class Bits> bool exchange(T& expected, T wanted) const {
    static_assert(sizeof(Bits) == sizeof(T));
    Bits before, after;
    memcpy(&before, &expected, sizeof(T));
    memcpy(&after, &wanted, sizeof(T));
    const Bits found = atomicCAS(reinterpret_cast<Bits*>(&place), before, after);
    memcpy(&expected, &found, sizeof(T));
    return found == before;
  }
};

}  // namespace cuda

namespace cooperative_groups {

// MLX launches these kernels in blocks of one dimension.
struct this_grid {
  uint64_t thread_rank() const {
    return ((uint64_t(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  }
};

}  // namespace cooperative_groups
