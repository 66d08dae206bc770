// The order of activations in which gemm.cu decodes 4-bit weights fastest.
//
// The tensor cores want two neighbours along K in each register. But one mask on a word of codes gives codes i and
// i + 4, and a lane that needs the whole of its own word loads less. A sum does not depend on the order of its terms, so
// the kernel that writes x moves its columns to match, in blocks of 64: column 16 t + 8 s + 4 h + i goes to place
// 32 s + 8 i + 2 t + h, for lane t of a quad and step s.
#include "types.cuh"

// The column that lies at a place.
__device__ constexpr u32 interleaved_source(u32 place) {
  const u32 s = place / 32 % 2, i = place / 8 % 4, t = place / 2 % 4, h = place % 2;
  return place / 64 * 64 + 16 * t + 8 * s + 4 * h + i;
}

// Store the eight columns from `first` on, which is a multiple of 8.
template <class H> DEVICE void store_interleaved(H* row, u32 first, const Vector<H, 8>& values) {
  const u32 t = first / 16 % 4, s = first / 8 % 2;
  H* to = row + (first / 64 * 64 + 32 * s + 2 * t);
  UNROLL for (int i = 0; i < 4; ++i) *reinterpret_cast<Vector<H, 2>*>(to + 8 * i) = {{values.at[i], values.at[i + 4]}};
}
