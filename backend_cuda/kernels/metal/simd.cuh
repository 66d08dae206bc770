// Barriers, and the functions of SIMD groups and quads. Each takes the place of its call as an extra argument.
#include "metal/converge.cuh"
#include "metal/maths.cuh"

#define METAL_PLACE inner::Place place = inner::FIRST

namespace msl::metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

DEVICE void threadgroup_barrier(mem_flags) { inner::meet(inner::LAST), __syncthreads(); }
DEVICE void simdgroup_barrier(mem_flags, METAL_PLACE) { __syncwarp(inner::meet(place)); }

namespace inner {

template <class T> DEVICE T shuffle(u32 lanes, T value, u32 from) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  UNROLL for (u32& word : words) word = __shfl_sync(lanes, word, from % 32);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Call `body` with a constant mask if all lanes are there, which is far cheaper.
template <class Body> DEVICE auto together(Place place, Body body) {
  if (__activemask() == ALL_LANES) return body(ALL_LANES);
  return body(wait_for_turn(place.order));
}

// Metal leaves the value of an inactive lane undefined. It is zero here, so that a sum of shuffles ignores that lane.
template <class T> DEVICE T read_lane(T value, u32 from, Place place) {
  return together(place, [&](u32 lanes) {
    const T theirs = shuffle(lanes, value, from);
    return lanes == ALL_LANES || lanes >> from & 1 ? theirs : T{};
  });
}

template <int WIDTH> DEVICE u32 first_of_group() { return lane() / WIDTH * WIDTH; }
template <int WIDTH> DEVICE u32 own_group(u32 lanes) {
  return lanes >> first_of_group<WIDTH>() & ALL_LANES >> (32 - WIDTH);
}

// Fold the values of the active lanes in [first, end), in order.
template <class T, class Op> __device__ __noinline__ T fold(u32 lanes, T value, u32 first, u32 end, T result, Op op) {
  bool started = false;
  for (u32 rest = lanes; rest; rest &= rest - 1) {
    const u32 from = lowest(rest);
    const T theirs = shuffle(lanes, value, from);
    if (first <= from && from < end) result = started ? T(op(result, theirs)) : theirs, started = true;
  }
  return result;
}

// bfloat is summed as float, as MLX has it.
template <class A> DEVICE auto widened(A value) {
  return lift([](auto each) { return conditional_t<same<decltype(each), bfloat>, float, decltype(each)>(each); },
              value);
}

// Neighbours first: the order that Apple's GPUs use.
template <int WIDTH, class A, class Op> DEVICE A reduce(A given, Place place, Op op) {
  auto value = widened(given);
  const u32 lanes = meet(place), first = first_of_group<WIDTH>();
  if (lanes != ALL_LANES) return A(fold(lanes, value, first, first + WIDTH, value, op));
  UNROLL for (int step = 1; step < WIDTH; step *= 2) value = op(value, shuffle(ALL_LANES, value, lane() ^ step));
  return A(value);
}

template <int WIDTH, bool INCLUSIVE, class A, class Op> DEVICE A scan(A given, int identity, Place place, Op op) {
  auto value = widened(given);
  using T = decltype(value);
  const u32 lanes = meet(place), first = first_of_group<WIDTH>();
  if (lanes != ALL_LANES) return A(fold(lanes, value, first, lane() + INCLUSIVE, T(identity), op));
  UNROLL for (u32 step = 1; step < WIDTH; step *= 2) {
    const T before = shuffle(ALL_LANES, value, lane() - step);
    if (lane() - first >= step) value = op(before, value);
  }
  if (INCLUSIVE) return A(value);
  value = shuffle(ALL_LANES, value, lane() - 1);
  return lane() == first ? A(identity) : A(value);
}

// Read the lane `by` above this one, or `filling` from the other end where that leaves a run of `modulo` lanes.
template <class T> DEVICE T shift(T value, T filling, int by, u32 modulo, Place place) {
  const u32 at = lane() % modulo + by, from = lane() - lane() % modulo + at % modulo;
  return together(place, [&](u32 lanes) {
    const T inside = shuffle(lanes, value, from), outside = shuffle(lanes, filling, from);
    return at < modulo ? inside : outside;
  });
}

template <int WIDTH> struct Vote {
  using vote_t = conditional_t<WIDTH == 32, ulong, u16>;
  vote_t bits;
  constexpr explicit Vote(vote_t bits = 0) : bits(bits) {}
  constexpr explicit operator vote_t() const { return bits; }
  constexpr bool all() const { return bits == ALL_LANES >> (32 - WIDTH); }
  constexpr bool any() const { return bits; }
};

}  // namespace inner

#define METAL_REDUCTION(name, WIDTH, ...)                                                     \
  template <class A, inner::Numeric<A> = 0> DEVICE A name(A value, METAL_PLACE) {             \
    return inner::reduce<WIDTH>(value, place, [](auto a, auto b) { return __VA_ARGS__; });    \
  }
#define METAL_SCAN(name, WIDTH, INCLUSIVE, identity, op)                                                \
  template <class A, inner::Numeric<A> = 0> DEVICE A name(A value, METAL_PLACE) {                       \
    return inner::scan<WIDTH, INCLUSIVE>(value, identity, place, [](auto a, auto b) { return a op b; }); \
  }
// `from` counts within the group. A lane that would leave the group keeps its own value.
#define METAL_SHUFFLE(name, WIDTH, from)                                                      \
  template <class T> DEVICE T name(T value, u16 argument, METAL_PLACE) {                      \
    const u32 own = inner::lane() % WIDTH, other = from;                                      \
    return inner::read_lane(value, inner::first_of_group<WIDTH>() + (other < WIDTH ? other : own), place); \
  }
#define METAL_FILL(name, WIDTH, sign)                                                                            \
  template <class T> DEVICE T name(T value, inner::Exactly<T> filling, u16 by, u16 modulo, METAL_PLACE) {        \
    return inner::shift(value, filling, sign by, modulo, place);                                                 \
  }                                                                                                              \
  template <class T> DEVICE T name(T value, inner::Exactly<T> filling, u16 by, METAL_PLACE) {                    \
    return inner::shift(value, filling, sign by, WIDTH, place);                                                  \
  }

#define METAL_GROUP(group, WIDTH)                                                                          \
  METAL_REDUCTION(group##_sum, WIDTH, a + b)                                                               \
  METAL_REDUCTION(group##_product, WIDTH, a * b)                                                           \
  METAL_REDUCTION(group##_max, WIDTH, max(a, b))                                                           \
  METAL_REDUCTION(group##_min, WIDTH, min(a, b))                                                           \
  METAL_REDUCTION(group##_and, WIDTH, a & b)                                                               \
  METAL_REDUCTION(group##_or, WIDTH, a | b)                                                                \
  METAL_REDUCTION(group##_xor, WIDTH, a ^ b)                                                               \
  METAL_SCAN(group##_prefix_inclusive_sum, WIDTH, true, 0, +)                                              \
  METAL_SCAN(group##_prefix_exclusive_sum, WIDTH, false, 0, +)                                             \
  METAL_SCAN(group##_prefix_inclusive_product, WIDTH, true, 1, *)                                          \
  METAL_SCAN(group##_prefix_exclusive_product, WIDTH, false, 1, *)                                         \
  METAL_SHUFFLE(group##_shuffle, WIDTH, argument % WIDTH)                                                  \
  METAL_SHUFFLE(group##_broadcast, WIDTH, argument % WIDTH)                                                \
  METAL_SHUFFLE(group##_shuffle_xor, WIDTH, own ^ argument)                                                \
  METAL_SHUFFLE(group##_shuffle_up, WIDTH, own - argument)                                                 \
  METAL_SHUFFLE(group##_shuffle_down, WIDTH, own + argument)                                               \
  METAL_SHUFFLE(group##_shuffle_rotate_up, WIDTH, (own - argument) % WIDTH)                                \
  METAL_SHUFFLE(group##_shuffle_rotate_down, WIDTH, (own + argument) % WIDTH)                              \
  METAL_FILL(group##_shuffle_and_fill_up, WIDTH, -)                                                        \
  METAL_FILL(group##_shuffle_and_fill_down, WIDTH, +)                                                      \
  using group##_vote = inner::Vote<WIDTH>;                                                                 \
  DEVICE group##_vote group##_ballot(bool test, METAL_PLACE) {                                             \
    return group##_vote(inner::own_group<WIDTH>(__ballot_sync(inner::meet(place), test)));                 \
  }                                                                                                        \
  DEVICE group##_vote group##_active_threads_mask(METAL_PLACE) { return group##_ballot(true, place); }     \
  DEVICE bool group##_any(bool test, METAL_PLACE) { return group##_ballot(test, place).any(); }            \
  DEVICE bool group##_all(bool test, METAL_PLACE) { return !group##_any(!test, place); }                   \
  DEVICE bool group##_is_first(METAL_PLACE) {                                                              \
    return inner::lowest(group##_active_threads_mask(place).bits) == inner::lane() % WIDTH;                \
  }                                                                                                        \
  template <class T> DEVICE T group##_broadcast_first(T value, METAL_PLACE) {                              \
    const u32 lanes = inner::meet(place);                                                                  \
    return inner::shuffle(lanes, value,                                                                    \
                          inner::first_of_group<WIDTH>() + inner::lowest(inner::own_group<WIDTH>(lanes))); \
  }
METAL_GROUP(simd, 32)
METAL_GROUP(quad, 4)
#undef METAL_GROUP
#undef METAL_FILL
#undef METAL_SHUFFLE
#undef METAL_SCAN
#undef METAL_REDUCTION

}  // namespace msl::metal
