// Join the partial results of attention.cu. A thread makes four outputs, and a block's y is their sequence and token.
//
// Parameters: H; DV; THREADS; those of lengths.cuh. One split passes through unchanged.
#include "attention/lengths.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const float* partials, const int* integers, H* out, int query_slot, int key_slot, int max_queries, int capacity,
           int max_sequences, int window, int max_splits, int heads) {
  const Lengths lengths(integers, query_slot, key_slot, max_queries, capacity, max_sequences, window, max_splits);
  follow_earlier_kernels();
  const int first = 4 * (blockIdx.x * THREADS + threadIdx.x);
  const int head = first / DV;
  const int column = first % DV;
  if (head >= heads || blockIdx.y >= lengths.sequences * lengths.queries) return;

  const u64 row = blockIdx.y * heads + head;
  const u64 all_rows = gridDim.y * heads;
  float logs[MAX_SPLITS];
  Vector<float, 4> parts[MAX_SPLITS];
  float maximum = -3.4028235e38f;
  UNROLL for (int split = 0; split < MAX_SPLITS; ++split) {
    const float* from = partials + (math::min(split, lengths.kv_splits - 1) * all_rows + row) * PARTIAL_PITCH;
    logs[split] = from[DV];
    parts[split] = *reinterpret_cast<const Vector<float, 4>*>(from + column);
    maximum = fmaxf(maximum, logs[split]);
  }

  float total = 0;
  float sums[4] = {};
  UNROLL for (int split = 0; split < MAX_SPLITS; ++split) {
    if (split >= lengths.kv_splits) continue;
    const float weight = fast_exp2(logs[split] - maximum);
    total += weight;
    UNROLL for (int i = 0; i < 4; ++i) sums[i] += weight * parts[split].at[i];
  }
  Vector<H, 4> result;
  UNROLL for (int i = 0; i < 4; ++i) result.at[i] = lengths.kv_splits == 1 ? parts[0].at[i] : sums[i] / total;
  *reinterpret_cast<Vector<H, 4>*>(out + row * DV + column) = result;
}
