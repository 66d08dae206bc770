// How attention.cu divides its work, and where each piece finds its operands.
//
// The GROUP heads that share a key head are packed into one matrix of queries, with a row for each token and head. A
// piece of work is ROWS of those rows against one split of the keys that they see, KEYS at each step.
#include "attention/lengths.cuh"
#include "shared_matrix.cuh"

using Queries = SharedMatrix<H, ROWS, DK>;
using Keys = SharedMatrix<H, KEYS, DK>;
using Values = SharedMatrix<H, KEYS, DV>;

struct Problem : Lengths {
  const H *q, *k, *v, *sinks;
  const MASK* mask;
  void* out;
  bool writes_partials;
  int batch, max_queries, capacity, mask_batch, mask_head, mask_query;
  float scale;

  DEVICE int tiles() const { return ceil_div(queries * GROUP, ROWS); }
  DEVICE int pieces() const { return tiles() * kv_splits * batch * KEY_HEADS; }

  // The keys that a token sees.
  DEVICE int first_key(int token) const { return WINDOWED ? math::max(keys - queries + token + 1 - window, 0) : 0; }
  DEVICE int end_key(int token) const { return CAUSAL ? keys - queries + token + 1 : keys; }
};

// Divide `index` by a number that is usually 1, which then costs nothing.
DEVICE int take_remainder(u32& index, u32 divisor) {
  if (divisor == 1) return 0;
  const u32 remainder = index % divisor;
  index /= divisor;
  return remainder;
}

struct Work {
  const Problem& p;
  int sequence, key_head, split, first_row, rows, first_token, last_token, first_key, steps;

  // The last rows see the most keys, so they come first.
  DEVICE Work(const Problem& p, u32 index) : p(p) {
    key_head = index % KEY_HEADS;
    index /= KEY_HEADS;
    sequence = take_remainder(index, p.batch);
    split = take_remainder(index, p.kv_splits);
    first_row = (p.tiles() - 1 - index) * ROWS;
    rows = math::min(p.queries * GROUP - first_row, ROWS);
    first_token = token(0);
    last_token = token(rows - 1);

    first_key = p.first_key(first_token);
    steps = ceil_div<u32>(p.end_key(last_token) - first_key, KEYS);
    if (p.kv_splits > 1) {
      const int first_step = u32(steps * split) / p.kv_splits;
      first_key += first_step * KEYS;
      steps = u32(steps * (split + 1)) / p.kv_splits - first_step;
    }
  }

  DEVICE int token(u32 row) const { return (first_row + row) / GROUP; }
  DEVICE int head(u32 row) const { return key_head * GROUP + (first_row + row) % GROUP; }
  DEVICE int key(int step) const { return first_key + step * KEYS; }

  // A row's index in q and in the output.
  DEVICE u64 query_index(int row) const { return u32((sequence * p.max_queries + token(row)) * KEY_HEADS * GROUP + head(row)); }

  template <int THREADS> DEVICE void request_queries(Queries& to) const {
    const auto address = [&](int row, int down, int column) {
      return static_cast<const H*>(row_address(p.q + column, query_index(row + down), DK * sizeof(H)));
    };
    to.gather<THREADS>(address, is_aligned(p.q, 16), rows);
  }

  // Keys or values. Those past the last that a row sees may hold NaN, so they become zero.
  template <int THREADS, int WIDTH> DEVICE void request(SharedMatrix<H, KEYS, WIDTH>& to, const H* buffer, int step) const {
    const u64 first = u64(sequence * KEY_HEADS + key_head) * p.capacity + key(step);
    to.template request<THREADS>(buffer + first * WIDTH, WIDTH, p.end_key(last_token) - key(step));
  }
};
