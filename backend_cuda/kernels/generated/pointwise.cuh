// How a thread of a generated elementwise kernel reads and writes its WIDTH neighbouring elements.
#include "generated/elements.cuh"

// Element i of the result uses element i / repeat % count of a broadcast operand.
template <int WIDTH, bool WHOLE, class T> DEVICE Vector<T, WIDTH> read_operand(const T* x, u32 first, u32 repeat, u32 count) {
  Vector<T, WIDTH> values;
  if (WHOLE && is_aligned(x, alignof(Vector<T, WIDTH>))) return load<WIDTH>(x + first);
  UNROLL for (u32 i = 0; i < WIDTH; ++i) values.at[i] = x[WHOLE ? first + i : (first + i) / repeat % count];
  return values;
}
