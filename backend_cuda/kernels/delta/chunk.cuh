// What the producers of chunked_delta.cu leave in shared memory for one chunk of tokens.
//
// Let S be the state before the chunk, and D(t, s) the product of the decays of the tokens after s, up to t. Token t
// recalls S D(t, -1) k_t of the old state, and its residual r_t is v_t less that. All else is linear in the residuals:
//
//   update     u_t = beta_t (r_t - sum over s < t of (k_t . D(t, s) k_s) u_s)
//   output     y_t = S D(t, -1) q_t + sum over s <= t of (q_t . D(t, s) k_s) u_s
//   new state        S D(last, -1) + sum over s of u_s (D(last, s) k_s)^T
//
// The weights of the residuals in u and y do not depend on S, so chunks are prepared in parallel.
#include "reduce.cuh"
#include "shared_matrix.cuh"

constexpr int BLOCK_ROWS = 32;  // Of the state, so also the block's columns of v and y.

// A scalar decay applies after a product, so q and k stay exact in one bf16 term. Otherwise they decay before it.
constexpr int TERMS = PER_CHANNEL ? 2 : 1;
constexpr int KEY_ROWS = 0;                               // D(t, -1) k_t
constexpr int QUERY_ROWS = CHUNK;                         // D(t, -1) q_t
constexpr int UPDATE_ROWS = PER_CHANNEL ? 2 * CHUNK : 0;  // D(last, t) k_t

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
  Words4 values[CHUNK][BLOCK_ROWS / 8 + 1];  // Padded against bank conflicts.
  alignas(16) float factors[CHUNK];  // What the products of S with a token's key and query rows still lack.
  alignas(16) float decay[PER_CHANNEL ? DK : 1];  // D(last, -1)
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

// One head's inputs from some token on. The pitches are from one token to the next, in heads.
struct Inputs {
  const Q* q;
  const K* k;
  const V* v;
  const G* g;
  const BETA* beta;
  int tokens, key_pitch, pitch, dv;

  DEVICE bool has_aligned_vectors() const { return is_aligned(q, 16) && is_aligned(k, 16) && is_aligned(g, 16); }

  DEVICE Inputs from(int token) const {
    const u64 keys = u64(token) * key_pitch * DK;
    const u64 heads = u64(token) * pitch;
    const G* decays = g + heads * (PER_CHANNEL ? DK : 1);
    return {q + keys, k + keys, v + heads * dv, decays, beta + heads, tokens - token, key_pitch, pitch, dv};
  }
};

template <class T, int N> DEVICE Vector<T, N> load_vector(const T* from, bool aligned) {
  if (aligned) return *reinterpret_cast<const Vector<T, N>*>(from);
  Vector<T, N> vector;
  UNROLL for (int i = 0; i < N; ++i) vector.at[i] = from[i];
  return vector;
}
