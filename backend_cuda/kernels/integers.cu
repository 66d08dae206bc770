// Put numbers from the host into an array on the GPU. Parameters: VALUES, the kernel's integers; NAMES, their names.
#include "scalars.cuh"

extern "C" __global__ void KERNEL(int* out, VALUES) {
  const int values[] = {NAMES};
  UNROLL for (u32 i = 0; i < sizeof(values) / sizeof(int); ++i) out[i] = values[i];
}
