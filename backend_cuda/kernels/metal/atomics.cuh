// Metal's atomics, which are all relaxed.
#include "metal/maths.cuh"

namespace msl::metal {

enum memory_order { memory_order_relaxed };

template <class T> struct atomic {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "atomic<T> needs a type of 32 or 64 bits");
  T value;
};
using atomic_int = atomic<int>;
using atomic_uint = atomic<u32>;
using atomic_ulong = atomic<ulong>;
using atomic_float = atomic<float>;

namespace inner {

template <class T> using Word = conditional_t<sizeof(T) == 4, u32, u64>;

// Return the bits that were there.
template <class T> DEVICE Word<T> swap_if(volatile atomic<T>* at, Word<T> expected, T value) {
  return atomicCAS((Word<T>*)at, expected, as_type<Word<T>>(value));
}

template <class T, class Change> DEVICE T update(volatile atomic<T>* at, Change change) {
  for (Word<T> old = *(volatile Word<T>*)at;;) {
    const Word<T> found = swap_if(at, old, T(change(as_type<T>(old))));
    if (found == old) return as_type<T>(old);
    old = found;
  }
}

}  // namespace inner

template <class T> DEVICE T atomic_load_explicit(const volatile atomic<T>* at, memory_order) { return at->value; }
template <class T> DEVICE void atomic_store_explicit(volatile atomic<T>* at, inner::Exactly<T> value, memory_order) {
  at->value = value;
}

template <class T>
DEVICE bool atomic_compare_exchange_weak_explicit(volatile atomic<T>* at, T* expected, inner::Exactly<T> value,
                                                  memory_order, memory_order) {
  const auto old = as_type<inner::Word<T>>(*expected), found = inner::swap_if(at, old, value);
  *expected = as_type<T>(found);
  return found == old;
}

#define METAL_ATOMIC(name, ...)                                                                      \
  template <class T>                                                                                 \
  DEVICE T atomic_##name##_explicit(volatile atomic<T>* at, inner::Exactly<T> value, memory_order) { \
    return __VA_ARGS__;                                                                              \
  }
#define METAL_UPDATE(name, ...) METAL_ATOMIC(name, inner::update(at, [=](T old) { return __VA_ARGS__; }))
METAL_ATOMIC(fetch_add, atomicAdd((T*)at, value))
METAL_ATOMIC(fetch_sub, atomicAdd((T*)at, -value))
METAL_UPDATE(exchange, value)
METAL_UPDATE(fetch_max, max(old, value))
METAL_UPDATE(fetch_min, min(old, value))
METAL_UPDATE(fetch_and, old & value)
METAL_UPDATE(fetch_or, old | value)
METAL_UPDATE(fetch_xor, old ^ value)
METAL_UPDATE(max, max(old, value))
METAL_UPDATE(min, min(old, value))
#undef METAL_UPDATE
#undef METAL_ATOMIC

}  // namespace msl::metal
