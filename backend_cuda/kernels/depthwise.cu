// A convolution along time of each channel with its own TAPS weights. A thread makes STEPS outputs of one channel.
// Parameters: X, TAPS, STEPS, THREADS.
#include "types.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const X* __restrict__ x, const X* __restrict__ weights, X* __restrict__ out, int length, int channels) {
  const int channel = blockIdx.y * THREADS + threadIdx.x, first = blockIdx.x * STEPS, outputs = length - TAPS + 1;
  if (channel >= channels) return;
  x += u64(blockIdx.z) * length * channels + channel, out += u64(blockIdx.z) * outputs * channels + channel;
  float taps[TAPS], window[STEPS + TAPS - 1];
  UNROLL for (int i = 0; i < STEPS + TAPS - 1; ++i) window[i] = x[u64(math::min(first + i, length - 1)) * channels];
  UNROLL for (int i = 0; i < TAPS; ++i) taps[i] = weights[channel * TAPS + i];
  UNROLL for (int step = 0; step < STEPS; ++step) {
    float sum = 0;
    UNROLL for (int i = 0; i < TAPS; ++i) sum = fmaf(window[step + i], taps[i], sum);
    if (first + step < outputs) out[u64(first + step) * channels] = sum;
  }
}
