// Reductions in a fixed order, so that runs repeat bit for bit.
#include "types.cuh"

DEVICE float negative_infinity() { return __uint_as_float(0xff800000u); }

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {  // NaN wins, as in MLX.
  template <class T> DEVICE T operator()(T a, T b) const { return a > b || a != a ? a : b; }
};

// Combine the values of each LANES neighbouring lanes. Every lane gets the result.
template <int LANES = 32, class T, class Op> DEVICE T warp_reduce(T value, Op op) {
  UNROLL for (int step = LANES / 2; step; step /= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// Sum N values over N neighbouring lanes with N - 1 shuffles in all. The i-th lane gets the i-th sum.
template <int N> DEVICE float sum_and_scatter(float (&values)[N]) {
  UNROLL for (int half = N / 2; half; half /= 2) {
    const bool upper = threadIdx.x & half;
    UNROLL for (int i = 0; i < N / 2; ++i) {
      if (i >= half) break;
      const float kept = upper ? values[i + half] : values[i], sent = upper ? values[i] : values[i + half];
      values[i] = kept + __shfl_xor_sync(ALL_LANES, sent, half);
    }
  }
  return values[0];
}

// Combine the values of a whole block. `scratch` is shared memory for one value per warp.
template <int THREADS, class T, class Op> DEVICE T block_reduce(T value, Op op, T* scratch) {
  value = warp_reduce(value, op);
  __syncthreads();
  if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce<THREADS / 32>(scratch[threadIdx.x % (THREADS / 32)], op);
}
