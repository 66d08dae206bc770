// A launch that only takes a place in MLX's graph. The driver ignores the arguments that it is given.
extern "C" __global__ void KERNEL() {}
