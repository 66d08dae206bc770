// Attention in a type that the tensor cores do not take: float32, or bfloat16 on sm_75.
//
// Each query, key and value, and each row of a step's weights, is scaled by a power of two and split into PARTS f16
// values, as gemm/split.cuh says. Two parts take three products, since that of the low parts is below float32's rounding.
// A block does one piece of work. It loads the next operand into registers while it multiplies by this one.
#include "attention/softmax.cuh"
#include "gemm/split.cuh"

constexpr int THREADS = 2 * ROWS;
constexpr int PRODUCTS = 2 * PARTS - 1;

// The parts that a product takes. The small ones come first, since the tensor cores truncate their sums.
__device__ constexpr int left_part(int product) { return PARTS > 1 && product == 0; }
__device__ constexpr int right_part(int product) { return PARTS > 1 && product == 1; }

// Call store(part, pair) for each part of two values that are in f16's range.
template <class Store> DEVICE void split_pair(float first, float second, Store store) {
  const u32 high = round_pair<f16>(first, second);
  store(0, high);
  if constexpr (PARTS > 1) store(1, round_pair<f16>(first - f16_to_float(high), second - f16_to_float(high >> 16)));
}

// The scale of a row that LANES lanes share.
template <int LANES> DEVICE float row_scale(float largest) {
  return Splitter(warp_reduce<LANES>(largest, [](float a, float b) { return fmaxf(a, b); })).scale();
}

// A warp's 16 rows, as the left side of a product.
template <int WIDTH> struct SplitFragments {
  u32 parts[PARTS][WIDTH / 16][4];
  float scales[2];

  DEVICE SplitFragments(const float (&values)[WIDTH / 8][4]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      float largest = 0;
      UNROLL for (int i = 0; i < WIDTH / 4; ++i) largest = fmaxf(largest, fabsf(values[i / 2][2 * r + i % 2]));
      scales[r] = row_scale<4>(largest);
      const float inverse = inverse_of_power(scales[r]);
      UNROLL for (int j = 0; j < WIDTH / 8; ++j) {
        split_pair(values[j][2 * r] * inverse, values[j][2 * r + 1] * inverse,
                   [&](int part, u32 pair) { parts[part][j / 2][j % 2 * 2 + r] = pair; });
      }
    }
    if constexpr (HOPPER) {
      UNROLL for (int i = 0; i < PARTS * WIDTH / 16; ++i) wgmma_pin(parts[i % PARTS][i / PARTS]);
    }
  }
};

// A step's keys or values on their way to shared memory. Eight lanes share a row, in units of eight values.
template <int WIDTH, int PITCH> struct Loaded {
  static constexpr int ROWS_AT_ONCE = THREADS / 8, DOWN = ceil_div(KEYS, ROWS_AT_ONCE), ACROSS = ceil_div(WIDTH, 64);
  Vector<H, 8> units[DOWN][ACROSS];

  static DEVICE int row(int down) { return threadIdx.x / 8 + down * ROWS_AT_ONCE; }
  static DEVICE int unit(int across) { return threadIdx.x % 8 + 8 * across; }

  // Rows from `valid` on become zero.
  DEVICE Loaded(const H* from, int valid) : units{} {
    const auto each = [&](auto load) {
      UNROLL for (int i = 0; i < DOWN * ACROSS; ++i) {
        const int down = i / ACROSS, across = i % ACROSS;
        if (row(down) >= math::min(valid, KEYS) || (WIDTH % 64 && unit(across) >= WIDTH / 8)) continue;
        load(units[down][across], from + row(0) * PITCH + 8 * unit(0) + (down * ROWS_AT_ONCE * PITCH + 64 * across));
      }
    };
    if (is_aligned(from, 16)) {
      each([](Vector<H, 8>& to, const H* at) { to = *reinterpret_cast<const Vector<H, 8>*>(at); });
    } else {
      each([](Vector<H, 8>& to, const H* at) { UNROLL for (int i = 0; i < 8; ++i) to.at[i] = at[i]; });
    }
  }

  // Store the parts, whose columns are divided among several matrices, and each row's scale.
  template <int COUNT, int COLUMNS> DEVICE void store(SharedMatrix<f16, KEYS, COLUMNS> (&to)[PARTS][COUNT], float* scales) const {
    constexpr int UNITS = COLUMNS / 8;
    UNROLL for (int down = 0; down < DOWN; ++down) {
      if (KEYS % ROWS_AT_ONCE && row(down) >= KEYS) break;
      float largest = 0;
      UNROLL for (int i = 0; i < 8 * ACROSS; ++i) largest = fmaxf(largest, finite_magnitude(units[down][i / 8].at[i % 8]));
      const float scale = row_scale<8>(largest), inverse = inverse_of_power(scale);
      if (unit(0) == 0) scales[row(down)] = scale;
      UNROLL for (int across = 0; across < ACROSS; ++across) {
        Words4 words[PARTS];
        const H* values = units[down][across].at;
        UNROLL for (int i = 0; i < 4; ++i) {
          split_pair(values[2 * i] * inverse, values[2 * i + 1] * inverse,
                     [&](int part, u32 pair) { words[part].at[i] = pair; });
        }
        const int matrix = COUNT > 1 ? across : 0;
        UNROLL for (int part = 0; part < PARTS; ++part) to[part][matrix].unit(row(down), unit(across) - matrix * UNITS) = words[part];
      }
    }
    cp_async_wait_all();  // For its proxy fence.
    __syncthreads();
  }
};

// The values are multiplied this many columns at a time, into sums that start from zero at each step. Truncation would
// build up in a sum over all the keys.
constexpr int COLUMNS = PADDED_DV % 64 ? PADDED_DV : 64;

struct Shared {
  SharedMatrix<f16, KEYS, PADDED_DK> keys[PARTS][1];
  SharedMatrix<f16, KEYS, COLUMNS> values[PARTS][PADDED_DV / COLUMNS];
  alignas(8) float key_scales[KEYS], value_scales[KEYS];
};

DEVICE SplitFragments<PADDED_DK> load_queries(const Work& work) {
  float values[PADDED_DK / 8][4] = {};
  UNROLL for (int r = 0; r < 2; ++r) {
    const H* from = work.query(math::min(Softmax::row(r), work.rows - 1), Softmax::column());
    UNROLL for (int i = 0; i < DK / 4; ++i) values[i / 2][2 * r + i % 2] = from[i / 2 * 8 + i % 2];
  }
  return values;
}

DEVICE void scale_columns(Scores& scores, const float* scales) {
  UNROLL for (int j = 0; j < KEYS / 8; ++j) {
    const auto pair = *reinterpret_cast<const Vector<float, 2>*>(scales + 8 * j + Softmax::column());
    UNROLL for (int i = 0; i < 4; ++i) scores[j][i] *= pair.at[i % 2];
  }
}

DEVICE void attend(const Problem& p) {
  if (blockIdx.x >= p.pieces()) return;
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes());
  const Work work(p, blockIdx.x);
  Loaded<DK, K_PITCH> keys(work.keys(0), work.valid_keys(0));
  const auto queries = load_queries(work);

  Softmax softmax(work);
  Outputs outputs = {};
  _Pragma("unroll 1") for (int step = 0; step < work.steps; ++step) {
    keys.store(shared.keys, shared.key_scales);
    const Loaded<DV, V_PITCH> values(work.values(step), work.valid_keys(step));
    Scores scores;
    begin_products<HOPPER>();
    UNROLL for (int i = 0; i < PRODUCTS; ++i) {
      shared.keys[right_part(i)][0].multiply_transposed<HOPPER>(scores, queries.parts[left_part(i)], i);
    }
    end_products<HOPPER>(scores);
    scale_columns(scores, shared.key_scales);
    UNROLL for (int i = 0; i < KEYS / 2; ++i) scores[i / 4][i % 4] *= queries.scales[i % 4 / 2];
    softmax.weigh(scores, step);

    values.store(shared.values, shared.value_scales);
    keys = {work.keys(step + 1), step + 1 < work.steps ? work.valid_keys(step + 1) : 0};
    scale_columns(scores, shared.value_scales);
    const SplitFragments<KEYS> weights(scores);
    UNROLL for (int matrix = 0; matrix < PADDED_DV / COLUMNS; ++matrix) {
      float sums[COLUMNS / 8][4];
      begin_products<HOPPER>();
      UNROLL for (int i = 0; i < PRODUCTS; ++i) {
        UNROLL for (int k = 0; k < KEYS / 16; ++k) {
          shared.values[right_part(i)][matrix].multiply<HOPPER>(sums, weights.parts[left_part(i)][k], 16 * k, i || k);
        }
      }
      end_products<HOPPER>(sums);
      UNROLL for (int i = 0; i < COLUMNS / 2; ++i) {
        const int r = i % 4 / 2;
        float& output = outputs[matrix * COLUMNS / 8 + i / 4][i % 4];
        output = fmaf(output, softmax.rescales[r], sums[i / 4][i % 4] * weights.scales[r]);
      }
    }
  }
  softmax.store(outputs);
}
