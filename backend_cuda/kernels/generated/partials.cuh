// The result of a GEMM that may have split K. It reads like a pointer to H.
//
// With one split the result is stored as H. Otherwise each split has float sums, `stride` elements after the last's.
// Their number is a constant, so that no branch keeps one load from starting before another has ended.
#include "generated/elements.cuh"

template <class H, int SPLITS> struct Partials {
  const void* data;
  u64 stride;
  u64 offset = 0;

  DEVICE Partials operator+(u64 elements) const { return {data, stride, offset + elements}; }
  DEVICE H operator[](u64 index) const { return (*this + index).template read<1>().at[0]; }

  template <int N> DEVICE Vector<H, N> read() const {
    if constexpr (SPLITS == 1) return load<N>(static_cast<const H*>(data) + offset);
    const float* sums = static_cast<const float*>(data) + offset;
    Vector<float, N> total = load<N>(sums);
    UNROLL for (int split = 1; split < SPLITS; ++split) {
      const Vector<float, N> part = load<N>(sums + split * stride);
      UNROLL for (int i = 0; i < N; ++i) total.at[i] += part.at[i];
    }
    Vector<H, N> rounded;
    UNROLL for (int i = 0; i < N; ++i) rounded.at[i] = total.at[i];
    return rounded;
  }
};

template <int N, class H, int SPLITS> DEVICE Vector<H, N> load(const Partials<H, SPLITS>& from) {
  return from.template read<N>();
}
