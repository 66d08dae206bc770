// Expand `rows` rows of `width` codes, a unit per thread and step. Parameters: FORMAT, OUT, THREADS, STEPS.
#include "formats.cuh"

using Format = FORMAT;

// `after` is not read. It makes MLX wait for a product's input, rather than expand every layer's weights at once.
extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const u32* __restrict__ codes, const Format::Scale* __restrict__ scales,
           const Format::Scale* __restrict__ biases, const float* global_scale, const void* after,
           OUT* __restrict__ out, int rows, int width, int globally_scaled) {
  // Rows and groups follow each other with no gap, so a block can treat its share as one row.
  constexpr int SHARE = 8 * THREADS * STEPS, WIDTH = 16 / sizeof(OUT);
  const u64 share = blockIdx.z * gridDim.y + blockIdx.y;
  const i64 units = (i64(rows) * width - i64(share) * SHARE) / 8;
  if (units <= 0) return;
  const auto w = Weights<Format>{codes, scales, biases, SHARE}.from_row(share);
  const float scale = Format::GROUP == 16 && globally_scaled ? tensor_scale(*global_scale) : 1.0f;
  Vector<float, 8> values[STEPS];
  UNROLL for (int step = 0; step < STEPS; ++step) {
    values[step] = w.dequantize(math::min(i64(step * THREADS + threadIdx.x), units - 1));
  }
  UNROLL for (int step = 0; step < STEPS; ++step) {
    const int unit = step * THREADS + threadIdx.x;
    if (unit >= units) break;
    UNROLL for (int part = 0; part < 8; part += WIDTH) {
      Vector<OUT, WIDTH> v;
      UNROLL for (int i = 0; i < WIDTH; ++i) v.at[i] = values[step].at[part + i] * scale;
      *reinterpret_cast<Vector<OUT, WIDTH>*>(out + share * SHARE + 8 * unit + part) = v;
    }
  }
}
