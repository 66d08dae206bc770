// Metal's type traits. All of Metal's names live in `msl`, where they hide CUDA's own (float4, exp, min...).
#include "scalars.cuh"

namespace msl::metal {

template <class T, T V> struct integral_constant {
  using value_type = T;
  using type = integral_constant;
  static constexpr T value = V;
  constexpr operator T() const { return V; }
};
template <bool V> using bool_constant = integral_constant<bool, V>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool C, class T = void> using enable_if_t = typename enable_if<C, T>::type;

template <bool, class A, class B> struct conditional { using type = A; };
template <class A, class B> struct conditional<false, A, B> { using type = B; };
template <bool C, class A, class B> using conditional_t = typename conditional<C, A, B>::type;

template <class T> struct remove_cv { using type = T; };
template <class T> struct remove_cv<const T> : remove_cv<T> {};
template <class T> struct remove_cv<volatile T> : remove_cv<T> {};
template <class T> struct remove_cv<const volatile T> : remove_cv<T> {};
template <class T> using remove_cv_t = typename remove_cv<T>::type;

template <class T> struct remove_reference { using type = T; };
template <class T> struct remove_reference<T&> { using type = T; };
template <class T> struct remove_reference<T&&> { using type = T; };
template <class T> using remove_reference_t = typename remove_reference<T>::type;

namespace inner {

template <class Bits> struct Half;

// NVRTC puts every constexpr variable in the cubin, which MLX copies at each launch. Functions and enums cost nothing.
template <class A, class B> struct Same { enum : bool { YES = false }; };
template <class A> struct Same<A, A> { enum : bool { YES = true }; };
template <class T, class... List> constexpr bool among() { return (bool(Same<remove_cv_t<T>, List>::YES) || ...); }
template <class T> constexpr bool is_half = among<T, Half<f16>, Half<bf16>>();
template <class T> using Exactly = typename conditional<true, T, T>::type;  // Takes no part in deduction.

}  // namespace inner

template <class A, class B> constexpr bool is_same_v = same<A, B>;
template <class A, class B> struct is_same : bool_constant<same<A, B>> {};

#define METAL_TRAIT(name, ...)                              \
  template <class T> constexpr bool name##_v = __VA_ARGS__; \
  template <class T> struct name : bool_constant<name##_v<T>> {};
METAL_TRAIT(is_unsigned, inner::among<T, bool, u8, u16, u32, unsigned long, u64>())
METAL_TRAIT(is_integral, is_unsigned_v<T> || inner::among<T, char, i8, i16, int, long, i64>())
METAL_TRAIT(is_floating_point, inner::is_half<T> || inner::among<T, float>())
METAL_TRAIT(is_arithmetic, is_integral_v<T> || is_floating_point_v<T>)
METAL_TRAIT(is_signed, is_arithmetic_v<T> && !is_unsigned_v<T>)
#undef METAL_TRAIT

template <class To, class From> constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs two types of one size");
  return __builtin_bit_cast(To, value);
}

template <class T, unsigned long N> struct array {
  T elements[N];
  constexpr T& operator[](unsigned long i) { return elements[i]; }
  constexpr const T& operator[](unsigned long i) const { return elements[i]; }
  constexpr T* data() { return elements; }
  constexpr const T* data() const { return elements; }
  constexpr unsigned long size() const { return N; }
};

}  // namespace msl::metal
