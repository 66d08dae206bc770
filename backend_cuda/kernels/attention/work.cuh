// How attention.cu divides its work, and where each piece finds its operands.
//
// The GROUP heads that share a key head are packed into one matrix of queries, with a row for each token and head. A
// piece of work is ROWS of those rows against one split of the keys that they see, KEYS at each step.
#include "attention/lengths.cuh"
#include "shared_matrix.cuh"

constexpr int HEADS = KEY_HEADS * GROUP, PADDED_DK = ceil_div(DK, 16) * 16;
enum MaskAxis { MASK_SEQUENCES = 1, MASK_HEADS = 2, MASK_QUERIES = 4 };

using Queries = SharedMatrix<H, ROWS, PADDED_DK, DK>;
using Keys = SharedMatrix<H, KEYS, PADDED_DK, DK>;
using Values = SharedMatrix<H, KEYS, PADDED_DV, DV>;

struct Problem : Lengths {
  const H *q, *k, *v, *sinks;
  const MASK* mask;
  void* out;
  bool writes_partials;
  int max_rows, capacity, mask_axes;
  float scale;

  DEVICE int tiles() const { return ceil_div(queries * GROUP, ROWS); }
  DEVICE int pieces() const { return tiles() * kv_splits * sequences * KEY_HEADS; }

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

  // If CAUSAL, the last rows see the most keys, so they come first. Otherwise tiles that share keys run together.
  DEVICE Work(const Problem& p, u32 index) : p(p) {
    const int tile = CAUSAL ? 0 : take_remainder(index, p.tiles());
    key_head = index % KEY_HEADS;
    index /= KEY_HEADS;
    sequence = take_remainder(index, p.sequences);
    split = take_remainder(index, p.kv_splits);
    first_row = (CAUSAL ? p.tiles() - 1 - index : tile) * ROWS;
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

  DEVICE u32 flat_token(int row) const { return sequence * p.queries + token(row); }
  DEVICE u64 output_index(int row) const { return flat_token(row) * HEADS + head(row); }

  DEVICE const H* query(int row, int column) const {
    constexpr int UNIT = Q_PITCH % DK ? 8 : DK;
    const u32 units = flat_token(row) * (Q_PITCH / UNIT) + head(row) * (DK / UNIT);
    return static_cast<const H*>(row_address(p.q + column, units, UNIT * sizeof(H)));
  }

  // A row's mask, from the first key on.
  DEVICE const MASK* mask(int row, int token) const {
    int line = p.mask_axes & MASK_SEQUENCES ? sequence : 0;
    if (!KEY_MASK && p.mask_axes & MASK_HEADS) line = line * HEADS + head(row);
    if (!KEY_MASK && p.mask_axes & MASK_QUERIES) line = line * p.queries + token;
    return p.mask + i64(line) * p.keys;
  }

  // A step's keys and values. Those past the last that a row sees may hold NaN, so they are to become zero.
  DEVICE const H* keys(int step) const { return p.k + offset(step, DK, K_PITCH); }
  DEVICE const H* values(int step) const { return p.v + offset(step, DV, V_PITCH); }
  DEVICE int valid_keys(int step) const { return p.end_key(last_token) - key(step); }

  template <int THREADS, class Matrix> DEVICE void request_queries(Matrix& to) const {
    const auto address = [&](int row, int down, int column) { return query(row + down, column); };
    to.template gather<THREADS>(address, is_aligned(p.q, 16), rows);
  }
  template <int THREADS, class Matrix> DEVICE void request_keys(Matrix& to, int step) const {
    to.template request<THREADS>(keys(step), K_PITCH, valid_keys(step));
  }
  template <int THREADS, class Matrix> DEVICE void request_values(Matrix& to, int step) const {
    to.template request<THREADS>(values(step), V_PITCH, valid_keys(step));
  }

 private:
  DEVICE u64 offset(int step, int width, int pitch) const {
    if (BY_TOKEN) return u64(sequence * p.keys + key(step)) * pitch + key_head * width;
    return (u64(sequence * KEY_HEADS + key_head) * p.capacity + key(step)) * pitch;
  }
};
