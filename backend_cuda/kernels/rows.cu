// out[i] = x[indices[i]] for rows of `pieces` x sizeof(Piece) bytes, or a plain copy unless `indexed`.
// Each `indexed` consecutive indices pick from their own block of `x_rows` rows.
// Negative indices count from the end, and others are clamped. Parameters: INDEX, BYTES per piece, THREADS, STEPS.
#include "types.cuh"

using Piece = Vector<u8, BYTES>;

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const u8* __restrict__ x, const INDEX* __restrict__ indices, Piece* __restrict__ out, int x_rows, int rows,
           int pieces, int indexed) {
  const u64 total = u64(rows) * pieces, first = u64(blockIdx.z * gridDim.y + blockIdx.y) * THREADS * STEPS;
  const u64 first_row = first / pieces;
  const u32 first_piece = first - first_row * pieces;
  using Word = Vector<u32, math::max(BYTES / 4, 1)>;
  Word values[STEPS];
  UNROLL for (int step = 0; step < STEPS; ++step) {
    const u32 at = step * THREADS + threadIdx.x, piece = first_piece + at;
    if (first + at >= total) break;
    u64 source = first + at;
    if (indexed) {
      const u32 row = first_row + piece / pieces, block = indexed == rows ? 0 : row / indexed;
      const i64 index = indices[row];
      source = u64(block) * x_rows + math::min(u64(index < 0 ? index + x_rows : index), u64(x_rows - 1));
      source = source * pieces + piece % pieces;
    }
    if (BYTES >= 4 && is_aligned(x, BYTES)) {
      values[step] = reinterpret_cast<const Word*>(x)[source];
    } else {
      values[step] = {};
      UNROLL for (int i = 0; i < BYTES; ++i) values[step].at[i / 4] |= u32(x[source * BYTES + i]) << 8 * (i % 4);
    }
  }
  UNROLL for (int step = 0; step < STEPS; ++step) {
    const u64 at = first + step * THREADS + threadIdx.x;
    if (at >= total) break;
    if constexpr (BYTES >= 4) {
      reinterpret_cast<Word*>(out)[at] = values[step];
    } else {
      UNROLL for (int i = 0; i < BYTES; ++i) out[at].at[i] = values[step].at[0] >> 8 * i;
    }
  }
}
