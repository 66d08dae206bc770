// Attention over a prompt. A block takes QUERIES of one head, 16 to a warp, and walks the keys KEYS at a time. Its two
// halves take turns: while one has the tensor cores, the other weighs its scores.
//
// Parameters: H, a half-precision type; DK and DV, the heads' widths; QUERIES; KEYS; CAUSAL; SINKS; MASKED, and the
// MASK's type; HOPPER, whether to use its wide MMA; BLOCKS, how many should fit on a multiprocessor.
// q and out are [batch, query, head, width], k and v [batch, head, key, width].
#include "reduce.cuh"
#include "attention/tile.cuh"

constexpr int THREADS = 2 * QUERIES, PART = DV % 128 ? 8 : 16, PARTS = DV / 8 / PART;
constexpr float LOWEST = -3.4028235e38f, LOG2_E = 1.442695041f;
constexpr float UNIT = MASKED ? 1 : LOG2_E;  // Of the scores. A mask's lowest value would overflow in the faster one.

DEVICE float weight_of(float score) { return fast_exp2(score * (LOG2_E / UNIT)); }

using Keys = Tile<H, KEYS, DK, HOPPER>;
using Values = Tile<H, KEYS, DV, HOPPER>;
struct Tiles {
  Keys keys[2];
  Values values[2];
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    KERNEL(const H* q, const H* k, const H* v, const MASK* mask, const H* sinks, const int* integers, const void*, const void*,
           H* out, int max_queries, int capacity, int position_slot, int window, int repeats, int mask_batch, int mask_head, int mask_query, float scale) {
  const int queries = position_slot < 0 ? max_queries : integers[0];
  const int keys = position_slot < 0 ? capacity : integers[position_slot] + queries;
  Tiles& tiles = *reinterpret_cast<Tiles*>(shared_bytes());
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, heads = gridDim.x, head = blockIdx.x, batch = blockIdx.z;
  const int start = QUERIES * (gridDim.y - 1 - blockIdx.y), own = start + threadIdx.x / 32 * 16 + g;  // The longest go first.
  if (start >= queries) return;
  const int earlier = keys - queries, runs = ceil_div(CAUSAL ? math::min(earlier + start + QUERIES, keys) : keys, KEYS);
  const u64 key_row = u64(batch * (heads / repeats) + head / repeats) * capacity;
  k += key_row * DK, v += key_row * DV, mask += u64(batch) * mask_batch + u64(head) * mask_head;
  tiles.keys[0].request<THREADS>(k, keys);

  const auto row = [&](int r) { return math::min(own + 8 * r, queries - 1); };
  const auto place = [&](int r) { return u64(batch * queries + row(r)) * heads + head; };
  const float sink = SINKS ? sinks[head] * UNIT : LOWEST;
  u32 a[DK / 16][4], weights[KEYS / 16][4];
  float largest[2], total[2], scores[KEYS / 8][4], sums[PARTS][PART][4] = {};
  UNROLL for (int r = 0; r < 2; ++r) {
    largest[r] = fmaxf(sink, LOWEST), total[r] = SINKS && t == 0 ? weight_of(sink - largest[r]) : 0;
    const H* pairs = q + place(r) * DK + 2 * t;
    UNROLL for (int i = 0; i < DK / 8; ++i) a[i / 2][i % 2 * 2 + r] = pairs[8 * i].bits | u32(pairs[8 * i + 1].bits) << 16;
  }

  const auto request_after = [&](int run) {
    const int first = run * KEYS, next = first + KEYS;
    if (run + 1 < runs) tiles.keys[(run + 1) & 1].request<THREADS>(k + u64(next) * DK, keys - next);
    if (run < runs) tiles.values[run & 1].request<THREADS>(v + u64(first) * DV, keys - first);
  };
  const auto weigh = [&](int run) {
    const int first = run * KEYS;
    UNROLL for (int i = 0; i < KEYS / 2; ++i) scores[i / 4][i % 4] *= scale * UNIT;
    if (MASKED || window < keys || first + KEYS > (CAUSAL ? earlier + start + 1 : keys)) {
      UNROLL for (int i = 0; i < KEYS / 2; ++i) {
        const int r = i % 4 / 2, ahead = i / 4 * 8 + i % 2;
        const bool exists = ahead < (CAUSAL ? earlier + row(r) + 1 : keys) - first - 2 * t &&
                            earlier + row(r) - (first + 2 * t + ahead) < window;
        float& score = scores[i / 4][i % 4];
        if constexpr (MASKED) {  // As in MLX, a query that sees nothing takes the mean of the values.
          const MASK seen = exists ? (mask + u32(row(r) * mask_query + first + 2 * t))[ahead] : MASK{};
          score = !same<MASK, bool> ? score + seen : seen ? score : LOWEST;
        }
        if (!exists) score = __uint_as_float(0xff800000);
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      float top = largest[r], sum = 0;
      UNROLL for (int i = 0; i < KEYS / 4; ++i) top = fmaxf(top, scores[i / 2][2 * r + i % 2]);
      top = warp_reduce<4>(top, [](float a, float b) { return fmaxf(a, b); });
      UNROLL for (int i = 0; i < KEYS / 4; ++i) {
        float& score = scores[i / 2][2 * r + i % 2];
        sum += score = weight_of(score - top);
      }
      const float rescale = weight_of(largest[r] - top);
      largest[r] = top, total[r] = total[r] * rescale + sum;
      if (DV <= 128 && !warp_max(rescale != 1)) continue;  // Wider heads have no register to spare.
      UNROLL for (int i = 0; i < DV / 4; ++i) sums[i / 2 / PART][i / 2 % PART][2 * r + i % 2] *= rescale;
    }
    UNROLL for (int i = 0; i < KEYS / 4; ++i) weights[i / 4][i % 4] = round_pair<H>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
  };

  // Between two barriers, the early half multiplies and then weighs, and the late half weighs and then multiplies.
  const bool late = __shfl_sync(ALL_LANES, threadIdx.x / 128 % 2, 0);  // So the compiler knows that a warp agrees.
  if (late) cp_async_wait_all(), sync_anywhere(), request_after(0);
  _Pragma("unroll 1") for (int run = 0;; ++run) {
    if (!late) cp_async_wait_all(), sync_anywhere();
    if (run) tiles.values[(run - 1) & 1].times_columns(sums, weights);
    if (run == runs) break;
    tiles.keys[run & 1].times_rows(scores, a);
    if (late) cp_async_wait_all(), sync_anywhere();
    request_after(run + late);
    weigh(run);
  }

  UNROLL for (int r = 0; r < 2; ++r) {
    const float share = 1 / warp_reduce<4>(total[r], Sum{});
    u32* pairs = reinterpret_cast<u32*>(out + place(r) * DV) + t;
    UNROLL for (int j = 0; j < DV / 8; ++j) {
      const float* sum = sums[j / PART][j % PART] + 2 * r;
      if (own + 8 * r < queries) pairs[4 * j] = round_pair<H>(sum[0] * share, sum[1] * share);
    }
  }
}
