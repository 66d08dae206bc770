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
  int batch, key_heads, max_queries, capacity, mask_batch, mask_head, mask_query;
  float scale;

  DEVICE int tiles() const { return ceil_div(queries * GROUP, ROWS); }
  DEVICE int pieces() const { return tiles() * kv_splits * batch * key_heads; }

  // The keys that a token sees.
  DEVICE int first_key(int token) const { return WINDOWED ? math::max(keys - queries + token + 1 - window, 0) : 0; }
  DEVICE int end_key(int token) const { return CAUSAL ? keys - queries + token + 1 : keys; }
};

struct Work {
  const Problem& p;
  int sequence, key_head, split, first_row, rows, first_token, last_token, first_key, steps;

  // The last rows see the most keys, so they come first.
  DEVICE Work(const Problem& p, u32 index) : p(p) {
    key_head = index % p.key_heads;
    index /= p.key_heads;
    sequence = index % p.batch;
    index /= p.batch;
    split = index % p.kv_splits;
    first_row = (p.tiles() - 1 - index / p.kv_splits) * ROWS;
    rows = math::min(p.queries * GROUP - first_row, ROWS);
    first_token = token(0);
    last_token = token(rows - 1);

    const u32 all_steps = ceil_div<u32>(p.end_key(last_token) - p.first_key(first_token), KEYS);
    const int first_step = all_steps * split / p.kv_splits;
    steps = all_steps * (split + 1) / p.kv_splits - first_step;
    first_key = p.first_key(first_token) + first_step * KEYS;
  }

  DEVICE int token(u32 row) const { return (first_row + row) / GROUP; }
  DEVICE int head(u32 row) const { return key_head * GROUP + (first_row + row) % GROUP; }
  DEVICE int key(int step) const { return first_key + step * KEYS; }

  // A row's index in q and in the output.
  DEVICE u64 query_index(int row) const { return u32((sequence * p.max_queries + token(row)) * p.key_heads * GROUP + head(row)); }

  template <int THREADS> DEVICE void request_queries(Queries& to) const {
    const auto address = [&](int row, int down, int column) {
      return static_cast<const H*>(row_address(p.q + column, query_index(row + down), DK * sizeof(H)));
    };
    to.gather<THREADS>(address, is_aligned(p.q, 16), rows);
  }

  // Keys or values. Those past the last that a row sees may hold NaN, so they become zero.
  template <int THREADS, int WIDTH> DEVICE void request(SharedMatrix<H, KEYS, WIDTH>& to, const H* buffer, int step) const {
    const u64 first = u64(sequence * p.key_heads + key_head) * p.capacity + key(step);
    to.template request<THREADS>(buffer + first * WIDTH, WIDTH, p.end_key(last_token) - key(step));
  }
};
