// What the producers of chunked_delta.cu leave in shared memory for one chunk of 16 tokens.
//
// Let S be the state before the chunk, and D(t, s) the product of the decays of the tokens after s, up to t. Token t
// recalls S D(t, -1) k_t of the old state, and its residual r_t is v_t less that. All else is linear in the residuals:
//
//   update     u_t = beta_t (r_t - sum over s < t of (k_t . D(t, s) k_s) u_s)
//   output     y_t = S D(t, -1) q_t + sum over s <= t of (q_t . D(t, s) k_s) u_s
//   new state        S D(15, -1) + sum over s of u_s (D(15, s) k_s)^T
//
// The weights of the residuals in u and y do not depend on S, so chunks are prepared in parallel.
#include "reduce.cuh"
#include "shared_matrix.cuh"

constexpr int CHUNK = 16;
constexpr int BLOCK_ROWS = 32;  // Of the state, so also the block's columns of v and y.

// A scalar decay applies after a product, so q and k stay exact in one bf16 term. Otherwise they decay before it.
constexpr int TERMS = PER_CHANNEL ? 2 : 1;
constexpr int KEY_ROWS = 0;                               // D(t, -1) k_t
constexpr int QUERY_ROWS = CHUNK;                         // D(t, -1) q_t
constexpr int UPDATE_ROWS = PER_CHANNEL ? 2 * CHUNK : 0;  // D(15, t) k_t

using Float2 = Vector<float, 2>;
using Float4 = Vector<float, 4>;

// k_t . k_s and q_t . k_s at [t][s], with a per-channel decay between them. Only the lower triangles are read.
struct alignas(16) DotProducts {
  float keys[CHUNK][CHUNK];
  float queries[CHUNK][CHUNK];
};

struct Chunk {
  SharedMatrix<bf16, PER_CHANNEL ? 3 * CHUNK : 2 * CHUNK, DK> vectors[TERMS];
  union {
    DotProducts dots;
    SharedMatrix<bf16, CHUNK, 4 * CHUNK> weights;  // Row s has r_s's weights in u and in y: hi terms, then lo terms.
  };
  Words4 values[CHUNK][BLOCK_ROWS / 8 + 1];           // Padded against bank conflicts.
  alignas(16) float decay[PER_CHANNEL ? DK : CHUNK];  // D(15, -1) by channel, or D(t, -1) by token.
  alignas(16) float g[CHUNK];
  alignas(16) float beta[CHUNK];
};

// Two floats as the sum of two pairs of bf16, which keeps 16 of their 24 bits.
struct HiLo {
  u32 hi, lo;

  HiLo() = default;
  DEVICE HiLo(float first, float second) {
    hi = round_pair<bf16>(first, second);
    lo = round_pair<bf16>(first - __uint_as_float(hi << 16), second - __uint_as_float(hi & 0xffff0000));
  }
};
