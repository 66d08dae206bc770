// Append each sequence's chosen token, or `end_of_text` again if it has ended. One block takes all the sequences.
//
// `totals` are the rows' log-sum-exps. `gains` are the log-probabilities of the chosen tokens, or zero after the end.
// Parameters: TOKEN, THREADS.
#include "reduce.cuh"

__shared__ int scratch[THREADS / 32];

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const float* __restrict__ logits, const float* __restrict__ totals, const u32* __restrict__ chosen,
           const TOKEN* __restrict__ tokens, i64* __restrict__ longer, float* __restrict__ gains,
           bool* __restrict__ have_all_ended, int sequences, int vocabulary, int length, int end_of_text) {
  for (int i = threadIdx.x; i < sequences * length; i += THREADS) longer[i + i / length] = tokens[i];
  int open = 0;
  for (int row = threadIdx.x; row < sequences; row += THREADS) {
    const bool has_ended = tokens[(row + 1) * length - 1] == end_of_text;
    const int next = has_ended ? end_of_text : chosen[row];
    longer[row * (length + 1) + length] = next;
    gains[row] = (logits[u64(row) * vocabulary + chosen[row]] - totals[row]) * !has_ended;
    open += next != end_of_text;
  }
  open = block_reduce<THREADS>(open, Sum(), scratch);
  if (threadIdx.x == 0) *have_all_ended = open == 0;
}
