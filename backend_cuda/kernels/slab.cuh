// One warp's product of packed weights with half-precision activations, on tensor cores.
//
// The weights take the MMA's 16-row side and the activations its 8-column side, so one token costs no more than eight.
// A slab of ROWS x DEPTH codes goes from memory to registers (`fetch`), to the warp's shared memory (`commit`), and
// through the decoder into the MMA (`multiply`). The next fetch is in flight during each multiply.
//
// Lane (g, t) = (lane / 4, lane % 4) holds codes 8t to 8t + 7 of every 32. That is not the MMA's order along K, but
// the activations are read in the same order, so the sum is the same and the weights need no repacking.
#include "formats.cuh"

// PRECISE: multiply exact codes, then apply each group's scale and bias in float32. Otherwise weights are rounded
// to H first, which is faster with many columns. WORDS: the widest load that every row's length is a multiple of.
template <class F, class H, int ROWS, int DEPTH, int WORDS, bool PRECISE> struct Slab {
  static constexpr int TILES = ROWS / 16;
  static constexpr int ROW_WORDS = DEPTH * F::BITS / 32, GROUPS = most(DEPTH / F::GROUP, 1);
  // Padded so that the lanes of one read fall in different banks.
  static constexpr int PITCH = ceil_div(ROW_WORDS, 8) * 8 + (F::BITS == 8 ? 8 : 4);
  static constexpr int LOADS = ceil_div(ROWS * ROW_WORDS / WORDS, 32), SCALE_LOADS = ceil_div(ROWS * GROUPS, 32);
  // An MMA spans two groups of 16, but their scaled codes are exact in H.
  static constexpr bool FOLDED = !PRECISE || F::GROUP < 32;
  static constexpr int CHUNKS = F::GROUP >= 64 ? 2 : 1;  // Runs of 32 codes that share one scale.

  struct alignas(16) Shared {
    u32 codes[ROWS][PITCH];
    Vector<u32, 2> scale_bias[GROUPS][ROWS + 2];  // Two floats, or two pairs if FOLDED.
  };

  Vector<u32, WORDS> codes[LOADS];
  typename F::Scale scales[SCALE_LOADS], biases[SCALE_LOADS];

  // The row behind sums[tile][...][2 * half + ...]. A lane's rows are consecutive, so it can store them as a vector.
  static DEVICE int row_of(int tile, int half) { return threadIdx.x % 32 / 4 * 2 * TILES + 2 * tile + half; }
  static DEVICE int slot_of(int row) { return row % (2 * TILES) * 8 + row / (2 * TILES); }

  // Rows from `rows` on repeat the last one, and columns past the end read as zero.
  DEVICE void fetch(const Weights<F>& w, int rows, int k) {
    const int lane = threadIdx.x % 32;
    branch(is_aligned(w.codes, 4 * WORDS), [&](auto aligned) {
      UNROLL for (int i = 0; i < LOADS; ++i) {
        const int at = (32 * i + lane) * WORDS, word = k / 32 * F::BITS + at % ROW_WORDS;
        const u32* from = w.codes + u32(least(at / ROW_WORDS, rows - 1) * w.row_words() + word);
        codes[i] = {};
        if (word < w.row_words()) codes[i] = aligned.value ? load_once<WORDS>(from) : load_unaligned<WORDS>(from);
      }
    });
    UNROLL for (int i = 0; i < SCALE_LOADS; ++i) {
      const int at = 32 * i + lane, group = k / F::GROUP + at % GROUPS;
      const u32 index = least(at / GROUPS, rows - 1) * w.row_groups() + group;
      scales[i] = biases[i] = {};
      if (group < w.row_groups()) {
        scales[i] = w.scales[index];
        if constexpr (F::BIASED) biases[i] = w.biases[index];
      }
    }
  }

  DEVICE void commit(Shared& shared) const {
    const int lane = threadIdx.x % 32;
    __syncwarp();
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const int at = (32 * i + lane) * WORDS;
      if (at >= ROWS * ROW_WORDS) break;
      *reinterpret_cast<Vector<u32, WORDS>*>(&shared.codes[slot_of(at / ROW_WORDS)][at % ROW_WORDS]) = codes[i];
    }
    UNROLL for (int i = 0; i < SCALE_LOADS; ++i) {
      const int at = 32 * i + lane;
      if (at >= ROWS * GROUPS) break;
      const auto encode = [](float value) { return FOLDED ? twice(H(value).bits) : __float_as_uint(value); };
      shared.scale_bias[at % GROUPS][slot_of(at / GROUPS)] = {encode(F::scale(scales[i])), encode(float(biases[i]))};
    }
    __syncwarp();
  }

  // Add the committed slab's product with the first USED x 8 columns. `x(j, chunk)` gives this lane's eight
  // activations: column 8j + g, from 32 * chunk + 8t. The lane's sums are those of columns 8j + 2t and 8j + 2t + 1.
  template <int USED, int ALL, class X>
  static DEVICE void multiply(const Shared& shared, X x, float (&sums)[TILES][ALL][4]) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL for (int first = 0; first < DEPTH / 32; first += CHUNKS) {
      u32 a[TILES][2 * CHUNKS][4];
      Vector<u32, 2> scale_bias[TILES][2];
      UNROLL for (int r = 0; r < 2 * TILES; ++r) {
        const auto group = shared.scale_bias[(32 * first + (F::GROUP < 32 ? 8 * t : 0)) / F::GROUP][8 * r + g];
        scale_bias[r / 2][r % 2] = group;
        UNROLL for (int c = 0; c < CHUNKS; ++c) {
          u32 pairs[4];
          F::template codes<H>(read_unit<F::BITS>(shared.codes[8 * r + g] + (first + c) * F::BITS, t), pairs);
          UNROLL for (int i = 0; i < 4; ++i) {
            a[r / 2][2 * c + i / 2][2 * (i % 2) + r % 2] =
                FOLDED ? pair_fma<H>(pairs[i], group.at[0], group.at[1]) : pairs[i];
          }
        }
      }
      UNROLL for (int j = 0; j < USED; ++j) {
        constexpr u32 ONE = pair_of_power<H>(0);
        const u32 ones[4] = {ONE, ONE, ONE, ONE};
        float part[TILES][4] = {}, x_sum[4] = {};
        UNROLL for (int c = 0; c < CHUNKS; ++c) {
          const Words4 b = x(j, first + c);
          UNROLL for (int h = 0; h < 2; ++h) {
            UNROLL for (int tile = 0; tile < TILES; ++tile) {
              mma<H>(PRECISE ? part[tile] : sums[tile][j], a[tile][2 * c + h], b.at[2 * h], b.at[2 * h + 1]);
            }
            if constexpr (!FOLDED && F::BIASED) mma<H>(x_sum, ones, b.at[2 * h], b.at[2 * h + 1]);
          }
        }
        if constexpr (PRECISE) {
          UNROLL for (int i = 0; i < 4 * TILES; ++i) {
            float& sum = sums[i / 4][j][i % 4];
            const auto group = scale_bias[i / 4][i % 4 / 2];
            sum = fmaf(part[i / 4][i % 4], FOLDED ? 1.0f : __uint_as_float(group.at[0]), sum);
            if constexpr (!FOLDED && F::BIASED) sum = fmaf(x_sum[i % 2], __uint_as_float(group.at[1]), sum);
          }
        }
      }
    }
  }
};
