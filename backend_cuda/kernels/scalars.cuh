// Names for scalar types, and small compile-time helpers. Kernels include no CUDA header, so they compile quickly.
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

struct f16;
struct bf16;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

constexpr u32 ALL_LANES = 0xffffffffu;

template <class T> __device__ constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

// CUDA's own min and max are not constexpr.
namespace math {
template <class T> __device__ constexpr T min(T a, T b) { return a < b ? a : b; }
template <class T> __device__ constexpr T max(T a, T b) { return a > b ? a : b; }
}  // namespace math

// The largest power of two that divides `value`, up to `limit`, which is one too.
__device__ constexpr int largest_power_dividing(int value, int limit) { return math::min(value & -value, limit); }

// N consecutive values that move in one instruction.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};
using Words4 = Vector<u32, 4>;
