// Metal's vectors, with its sizes and alignments, and `lift`, which applies a scalar function to each component.
#include "metal/numbers.cuh"

namespace msl::metal {

template <class T, int N, bool PACKED = false> struct vec;
template <class T, int N> using packed_vec = vec<T, N, true>;

namespace inner {

template <class T> struct Layout {
  using Element = T;
  enum { WIDTH = 0 };
};
template <class T, int N, bool PACKED> struct Layout<vec<T, N, PACKED>> {
  using Element = T;
  enum { WIDTH = N };
};
template <class T> using Element = typename Layout<T>::Element;

template <class... A> constexpr int widest() {
  int width = 0;
  ((width = math::max<int>(width, Layout<A>::WIDTH)), ...);
  return width;
}
template <class... A> constexpr bool conform() {
  return ((Layout<A>::WIDTH == 0 || Layout<A>::WIDTH == widest<A...>()) && ...);
}
template <class... A> using Numeric = enable_if_t<(is_number<Element<A>> && ...) && conform<A...>(), int>;
template <class... A> using Vectorial = enable_if_t<widest<A...>() != 0, Numeric<A...>>;

template <class A> constexpr auto component(const A& a, int i) {
  if constexpr (Layout<A>::WIDTH != 0) return a[i];
  else return a;
}

// The type in which components meet: a scalar takes on the type of the vector beside it.
template <class A, class... Rest> constexpr auto meeting() {
  if constexpr (widest<A, Rest...>() == 0) return Common<A, Rest...>();
  else if constexpr (Layout<A>::WIDTH != 0) return Element<A>();
  else return meeting<Rest...>();
}
template <class... A> using Meeting = decltype(meeting<A...>());

template <class F, class... A> constexpr auto lift(F f, A... a) {
  if constexpr (widest<A...>() == 0) {
    return f(a...);
  } else {
    vec<decltype(f(component(a, 0)...)), widest<A...>()> result{};
    UNROLL for (int i = 0; i < widest<A...>(); ++i) result[i] = f(component(a, i)...);
    return result;
  }
}

template <class T, int N> struct Components {
  T all[N];
  constexpr T& operator[](int i) { return all[i]; }
  constexpr const T& operator[](int i) const { return all[i]; }
};
#define METAL_COMPONENTS(N, members, choice)                      \
  template <class T> struct Components<T, N> {                    \
    members;                                                      \
    constexpr T& operator[](int i) { return choice; }             \
    constexpr const T& operator[](int i) const { return choice; } \
  };
#define METAL_ALIAS(first, second) union { T first; T second; }
METAL_COMPONENTS(2, METAL_ALIAS(x, r); METAL_ALIAS(y, g), i == 0 ? x : y)
METAL_COMPONENTS(3, METAL_ALIAS(x, r); METAL_ALIAS(y, g); METAL_ALIAS(z, b), i == 0 ? x : i == 1 ? y : z)
METAL_COMPONENTS(4, METAL_ALIAS(x, r); METAL_ALIAS(y, g); METAL_ALIAS(z, b); METAL_ALIAS(w, a),
                 i == 0 ? x : i == 1 ? y : i == 2 ? z : w)
#undef METAL_ALIAS
#undef METAL_COMPONENTS

// The target of `v.xy = ...`.
template <class V, int... I> struct Part {
  using Value = vec<Element<V>, sizeof...(I)>;
  V& whole;
  constexpr Value operator=(Value value) const {
    int i = 0;
    ((whole[I] = value[i++]), ...);
    return value;
  }
#define METAL_UPDATE(op) \
  constexpr Value operator op##=(Value value) const { return *this = whole.template pick<I...>() op value; }
  METAL_UPDATE(+) METAL_UPDATE(-) METAL_UPDATE(*) METAL_UPDATE(/) METAL_UPDATE(%)
  METAL_UPDATE(&) METAL_UPDATE(|) METAL_UPDATE(^) METAL_UPDATE(<<) METAL_UPDATE(>>)
#undef METAL_UPDATE
};

}  // namespace inner

template <class T, int N, bool PACKED>
struct alignas(sizeof(T) * (PACKED ? 1 : N == 3 ? 4 : N)) vec : inner::Components<T, N> {
  vec() = default;
  template <class U, enable_if_t<inner::is_number<U>, int> = 0> constexpr vec(U value) : inner::Components<T, N>{} {
    UNROLL for (int i = 0; i < N; ++i) (*this)[i] = T(value);
  }
  constexpr vec(vec<T, N, !PACKED> other) : inner::Components<T, N>(other) {}
  template <class U, bool P, enable_if_t<!same<U, T>, int> = 0>
  constexpr explicit vec(vec<U, N, P> other) : inner::Components<T, N>{} {
    append(0, other);
  }
  template <class... A, enable_if_t<(sizeof...(A) > 1), int> = 0>
  constexpr vec(A... parts) : inner::Components<T, N>{} {
    static_assert((math::max<int>(1, inner::Layout<A>::WIDTH) + ...) == N, "wrong number of components for this vector");
    int filled = 0;
    ((filled = append(filled, parts)), ...);
  }

  // `v.zy` is rewritten to one of these.
  template <int... I> constexpr const vec<T, sizeof...(I)> pick() const {
    static_assert(((I < N) && ...), "this vector has no such component");
    return {(*this)[I]...};
  }
  template <int... I> constexpr inner::Part<vec, I...> part() {
    static_assert(((I < N) && ...), "this vector has no such component");
    return {*this};
  }

 private:
  template <class A> constexpr int append(int at, A part) {
    UNROLL for (int i = 0; i < math::max<int>(1, inner::Layout<A>::WIDTH); ++i) (*this)[at++] = T(inner::component(part, i));
    return at;
  }
};

#define METAL_BINARY(op, Result, right)                                                   \
  template <class A, class B, inner::Vectorial<A, B> = 0> constexpr auto operator op(A a, B b) { \
    using T = inner::Meeting<A, B>;                                                       \
    return inner::lift([](auto a, auto b) { return Result(T(a) op right); }, a, b);       \
  }
#define METAL_ARITHMETIC(op, right) \
  METAL_BINARY(op, T, right)        \
  template <class T, int N, bool P, class B> constexpr auto& operator op##=(vec<T, N, P>& a, B b) { return a = a op b; }
#define METAL_TEST(op) METAL_BINARY(op, bool, T(b))
#define METAL_UNARY(op, Result)                                                \
  template <class T, int N, bool P> constexpr auto operator op(vec<T, N, P> a) { \
    return inner::lift([](T a) { return Result(op a); }, a);                   \
  }
METAL_ARITHMETIC(+, T(b)) METAL_ARITHMETIC(-, T(b)) METAL_ARITHMETIC(*, T(b)) METAL_ARITHMETIC(/, T(b))
METAL_ARITHMETIC(%, T(b)) METAL_ARITHMETIC(&, T(b)) METAL_ARITHMETIC(|, T(b)) METAL_ARITHMETIC(^, T(b))
METAL_ARITHMETIC(<<, (b & (8 * sizeof(T) - 1))) METAL_ARITHMETIC(>>, (b & (8 * sizeof(T) - 1)))
METAL_TEST(==) METAL_TEST(!=) METAL_TEST(<) METAL_TEST(<=) METAL_TEST(>) METAL_TEST(>=) METAL_TEST(&&) METAL_TEST(||)
METAL_UNARY(+, T) METAL_UNARY(-, T) METAL_UNARY(~, T) METAL_UNARY(!, bool)
#undef METAL_BINARY
#undef METAL_ARITHMETIC
#undef METAL_TEST
#undef METAL_UNARY

#define METAL_VECTOR(name, T, N) \
  using name##N = vec<T, N>;     \
  using packed_##name##N = packed_vec<T, N>;
#define METAL_VECTORS(name, T) METAL_VECTOR(name, T, 2) METAL_VECTOR(name, T, 3) METAL_VECTOR(name, T, 4)
METAL_VECTORS(bool, bool) METAL_VECTORS(char, i8) METAL_VECTORS(uchar, u8) METAL_VECTORS(short, i16)
METAL_VECTORS(ushort, u16) METAL_VECTORS(int, int) METAL_VECTORS(uint, u32) METAL_VECTORS(long, long)
METAL_VECTORS(ulong, ulong) METAL_VECTORS(half, half) METAL_VECTORS(bfloat, bfloat) METAL_VECTORS(float, float)
#undef METAL_VECTORS
#undef METAL_VECTOR

}  // namespace msl::metal
