// Reductions in a fixed order, so that runs repeat bit for bit.
#include "types.cuh"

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

// Combine the values of a whole block. `scratch` is shared memory for one value per warp.
template <int THREADS, class T, class Op> DEVICE T block_reduce(T value, Op op, T* scratch) {
  value = warp_reduce(value, op);
  __syncthreads();
  if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce<THREADS / 32>(scratch[threadIdx.x % (THREADS / 32)], op);
}
