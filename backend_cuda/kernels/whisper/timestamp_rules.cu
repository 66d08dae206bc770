// Whisper's rules for timestamps: a block copies one sequence's logits, and bans the tokens that may not come next.
//
// Tokens below `end_of_text` are text, and those from `first_timestamp` on are timestamps. Each sequence has `length`
// tokens, of which the last `sampled` were generated. A timestamp may be earlier than the one before it, as in
// mlx-whisper. Parameters: TOKEN, THREADS.
#include "reduce.cuh"

__shared__ float scratch[THREADS / 32];

// Whether all timestamps together are likelier than any one other token.
DEVICE bool favours_timestamps(const float* logits, int first_timestamp, int vocabulary) {
  float text = negative_infinity(), timestamp = negative_infinity(), sum = 0;
  for (int i = threadIdx.x; i < first_timestamp; i += THREADS) text = Max()(text, logits[i]);
  for (int i = first_timestamp + threadIdx.x; i < vocabulary; i += THREADS) timestamp = Max()(timestamp, logits[i]);
  text = block_reduce<THREADS>(text, Max(), scratch);
  timestamp = block_reduce<THREADS>(timestamp, Max(), scratch);
  for (int i = first_timestamp + threadIdx.x; i < vocabulary; i += THREADS) sum += expf(logits[i] - timestamp);
  return timestamp + logf(block_reduce<THREADS>(sum, Sum(), scratch)) > text;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const float* __restrict__ logits, const TOKEN* __restrict__ tokens, float* __restrict__ out, int vocabulary,
           int length, int sampled, int end_of_text, int no_timestamps, int first_timestamp, int initial_timestamps) {
  logits += u64(blockIdx.x) * vocabulary, out += u64(blockIdx.x) * vocabulary;
  const TOKEN* past_last = tokens + u64(blockIdx.x + 1) * length;
  int begin = 0, end = vocabulary;  // Of the tokens that are allowed.
  if (sampled == 0) {
    begin = first_timestamp, end = first_timestamp + initial_timestamps;
  } else if (past_last[-1] >= first_timestamp) {
    const bool opens_segment = sampled == 1 || past_last[-2] >= first_timestamp;
    if (opens_segment) end = first_timestamp;
    else begin = end_of_text;
  }
  if (favours_timestamps(logits, first_timestamp, vocabulary)) begin = first_timestamp;
  for (int i = threadIdx.x; i < vocabulary; i += THREADS) {
    const bool is_allowed = begin <= i && i < end && i != no_timestamps;
    out[i] = logits[i] + (is_allowed ? 0.0f : negative_infinity());
  }
}
