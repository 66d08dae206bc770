// Attention over a prompt. A block takes 64 queries of one head, 16 to a warp, and walks the keys KEYS at a time.
//
// Parameters: H, a half-precision type; DK and DV, the heads' widths; KEYS; CAUSAL; SINKS; MASKED, and the MASK's type.
// q and out are [batch, query, head, width], k and v [batch, head, key, width]. Both products read whole vectors, in
// whatever order along the head that gives.
#include "reduce.cuh"

constexpr int THREADS = 128, K_UNITS = DK / 8, V_UNITS = DV / 8;
constexpr float LOWEST = -3.4028235e38f;

// The padding puts the lanes of one read in different banks.
struct Tiles {
  Words4 keys[KEYS][K_UNITS | 4], values[KEYS][V_UNITS + 1];
};

// A view may start between two vector boundaries.
DEVICE Words4 load_unit(const H* from) {
  if (is_aligned(from, 16)) return *reinterpret_cast<const Words4*>(from);
  Words4 unit;
  UNROLL for (int i = 0; i < 4; ++i) unit.at[i] = from[2 * i].bits | u32(from[2 * i + 1].bits) << 16;
  return unit;
}

// Rows from `rows` on read as zero.
template <int UNITS, int PITCH> DEVICE void request(Words4 (&tile)[KEYS][PITCH], const H* from, int rows) {
  if (is_aligned(from, 16)) {
    UNROLL for (u32 turn = 0, i = threadIdx.x; turn < KEYS * UNITS / THREADS; ++turn, i += THREADS) {
      copy_async(&tile[i / UNITS][i % UNITS], from + 8 * i, int(i / UNITS) < rows);
    }
    return;
  }
  _Pragma("unroll 1") for (u32 i = threadIdx.x; i < KEYS * UNITS; i += THREADS) {
    tile[i / UNITS][i % UNITS] = int(i / UNITS) < rows ? load_unit(from + 8 * i) : Words4{};
  }
}

DEVICE u32 paired(float a, float b) { return H(a).bits | u32(H(b).bits) << 16; }

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const H* q, const H* k, const H* v, const MASK* mask, const H* sinks, H* out, int queries, int keys, int repeats,
           int mask_batch, int mask_head, int mask_query, float scale) {
  Tiles& tiles = *reinterpret_cast<Tiles*>(shared_bytes());
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, heads = gridDim.x, head = blockIdx.x, batch = blockIdx.z;
  const int start = 64 * (gridDim.y - 1 - blockIdx.y), own = start + threadIdx.x / 32 * 16 + g;  // The longest go first.
  const int earlier = keys - queries, end = CAUSAL ? least(earlier + start + 64, keys) : keys;
  const u64 key_row = u64(batch * (heads / repeats) + head / repeats) * keys;
  k += key_row * DK, v += key_row * DV;
  request<K_UNITS>(tiles.keys, k, keys);

  u32 rows[2], a[DK / 16][4];
  float largest[2], total[2], sums[DV / 8][4] = {};
  UNROLL for (int r = 0; r < 2; ++r) {
    rows[r] = least(own + 8 * r, queries - 1);
    largest[r] = SINKS ? fmaxf(sinks[head], LOWEST) : LOWEST, total[r] = SINKS && t == 0 ? __expf(sinks[head] - largest[r]) : 0;
    UNROLL for (int c = 0; c < DK / 32; ++c) {
      const Words4 unit = load_unit(q + (u64(batch * queries + rows[r]) * heads + head) * DK + 32 * c + 8 * t);
      UNROLL for (int i = 0; i < 4; ++i) a[2 * c + i / 2][i % 2 * 2 + r] = unit.at[i];
    }
  }
  mask += u64(batch) * mask_batch + u64(head) * mask_head;

  _Pragma("unroll 1") for (int first = 0; first < end; first += KEYS) {
    wait_for_copies(), __syncthreads();
    request<V_UNITS>(tiles.values, v + u64(first) * DV, keys - first);
    float scores[KEYS / 8][4] = {};
    UNROLL for (int c = 0; c < DK / 32; ++c) {
      UNROLL for (int j = 0; j < KEYS / 8; ++j) {
        const Words4 b = tiles.keys[8 * j + g][4 * c + t];
        UNROLL for (int h = 0; h < 2; ++h) mma<H>(scores[j], a[2 * c + h], b.at[2 * h], b.at[2 * h + 1]);
      }
    }
    wait_for_copies(), __syncthreads();
    if (first + KEYS < end) request<K_UNITS>(tiles.keys, k + u64(first + KEYS) * DK, keys - first - KEYS);

    UNROLL for (int i = 0; i < KEYS / 2; ++i) scores[i / 4][i % 4] *= scale;
    if (MASKED || first + KEYS > (CAUSAL ? earlier + start : keys)) {
      UNROLL for (int i = 0; i < KEYS / 2; ++i) {
        const int key = first + i / 4 * 8 + 2 * t + i % 2, row = rows[i % 4 / 2];
        float& score = scores[i / 4][i % 4];
        if constexpr (MASKED) {  // As in MLX, a query that sees nothing takes the mean of the values.
          const MASK seen = mask[u32(row * mask_query + least(key, keys - 1))];
          score = !same<MASK, bool> ? score + seen : seen ? score : LOWEST;
        }
        if (key >= (CAUSAL ? earlier + row + 1 : keys)) score = __uint_as_float(0xff800000);
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      float top = largest[r];
      UNROLL for (int i = 0; i < KEYS / 4; ++i) top = fmaxf(top, scores[i / 2][2 * r + i % 2]);
      top = warp_reduce<4>(top, [](float a, float b) { return fmaxf(a, b); });
      const float shrink = __expf(largest[r] - top);
      largest[r] = top, total[r] *= shrink;
      UNROLL for (int i = 0; i < KEYS / 4; ++i) {
        float& score = scores[i / 2][2 * r + i % 2];
        total[r] += score = __expf(score - top);
      }
      UNROLL for (int i = 0; i < DV / 4; ++i) sums[i / 2][2 * r + i % 2] *= shrink;
    }

    // Tile 8c + e of the sums has values 64c + 8n + e in its columns n.
    UNROLL for (int j = 0; j < KEYS / 16; ++j) {
      u32 weights[4];
      UNROLL for (int i = 0; i < 4; ++i) weights[i] = paired(scores[2 * j + i / 2][i % 2 * 2], scores[2 * j + i / 2][i % 2 * 2 + 1]);
      UNROLL for (int c = 0; c < DV / 64; ++c) {
        Words4 units[4];
        UNROLL for (int i = 0; i < 4; ++i) units[i] = tiles.values[16 * j + i / 2 * 8 + 2 * t + i % 2][8 * c + g];
        UNROLL for (int e = 0; e < 8; ++e) {
          const auto across = [&](int i) { return __byte_perm(units[i].at[e / 2], units[i + 1].at[e / 2], e % 2 ? 0x7632 : 0x5410); };
          mma<H>(sums[8 * c + e], weights, across(0), across(2));
        }
      }
    }
  }

  UNROLL for (int r = 0; r < 2; ++r) {
    const float share = 1 / warp_reduce<4>(total[r], Sum{});
    Words4* to = reinterpret_cast<Words4*>(out + (u64(batch * queries + rows[r]) * heads + head) * DV) + 2 * t;
    UNROLL for (int i = 0; i < DV / 32; ++i) {
      const auto value = [&](int e) { return sums[i / 2 * 8 + e][2 * r + i % 2] * share; };
      Words4 unit;
      UNROLL for (int e = 0; e < 4; ++e) unit.at[e] = paired(value(2 * e), value(2 * e + 1));
      if (own + 8 * r < queries) to[i / 2 * 8 + i % 2] = unit;
    }
  }
}
