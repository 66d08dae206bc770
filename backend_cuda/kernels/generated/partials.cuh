// The result of a GEMM that may have split K. It reads like a pointer to H.
//
// With one split the result is stored as H. Otherwise each split has float sums, `stride` elements after the last's.
#include "generated/elements.cuh"

template <class H> struct Partials {
  const void* data;
  int splits;
  u64 stride;
  u64 offset = 0;

  DEVICE Partials operator+(u64 elements) const { return {data, splits, stride, offset + elements}; }
  DEVICE H operator[](u64 index) const { return (*this + index).template read<1>().at[0]; }

  template <int N> DEVICE Vector<H, N> read() const {
    if (splits == 1) return load<N>(static_cast<const H*>(data) + offset);
    const float* sums = static_cast<const float*>(data) + offset;
    Vector<float, N> total = load<N>(sums);
    _Pragma("unroll 3") for (int split = 1; split < splits; ++split) {
      const Vector<float, N> part = load<N>(sums + split * stride);
      UNROLL for (int i = 0; i < N; ++i) total.at[i] += part.at[i];
    }
    Vector<H, N> rounded;
    UNROLL for (int i = 0; i < N; ++i) rounded.at[i] = total.at[i];
    return rounded;
  }
};

template <int N, class H> DEVICE Vector<H, N> load(const Partials<H>& from) { return from.template read<N>(); }
