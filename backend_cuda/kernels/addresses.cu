// Write out the addresses of arrays, one for each thread. OTHERS declares all but the first.
#include "ptx.cuh"

extern "C" __global__ void KERNEL(const __grid_constant__ u64 first OTHERS, u64* addresses) {
  addresses[threadIdx.x] = parameter(first, threadIdx.x);
}
