// One warp's product of packed weights with half-precision activations, on tensor cores.
//
// The weights take the MMA's 16-row side and the activations its 8-column side, so one token costs no more than eight.
// A warp tile of ROWS x DEPTH codes goes from memory to registers (`fetch`), to the warp's shared memory (`commit`), and
// through the decoder into the MMA (`multiply`). async_tile.cuh is a way to shared memory that needs no registers.
//
// Lane (g, t) = (lane / 4, lane % 4) holds codes 8t to 8t + 7 of every 32. That is not the MMA's order along K, but
// the activations are read in the same order, so the sum is the same and the weights need no repacking.
#include "formats.cuh"

// PRECISE: multiply exact codes, then apply each group's scale and bias in float32. Otherwise weights are rounded
// to H first, which is faster with many columns. K is the length of a whole row.
template <class F, class H, int ROWS, int DEPTH, int K, bool PRECISE, Pairing PAIRING = NEIGHBOURS> struct WarpTile {
  static constexpr int MMA_TILES = ROWS / 16;
  static constexpr bool RAGGED = K % DEPTH != 0;
  static constexpr bool DENSE = same<F, Dense>;

  // The words of codes and the groups in a row: of the whole matrix, and of the tile.
  static constexpr int K_WORDS = K / 16 * F::BITS / 2, K_GROUPS = K / F::GROUP;
  static constexpr int ROW_WORDS = DEPTH * F::BITS / 32, GROUPS = math::max(DEPTH / F::GROUP, 1);

  // The widest load that both lengths are a multiple of. The codes must be aligned to it.
  static constexpr int WORDS = largest_power_dividing(K_WORDS | ROW_WORDS, 4);
  static constexpr int LOADS = ceil_div(ROWS * ROW_WORDS / WORDS, 32);
  static constexpr int SCALE_LOADS = DENSE ? 0 : ceil_div(ROWS * GROUPS, 32);

  // The lanes of one read must fall in different banks. Padding does that, but then an asynchronous copy fetches
  // half of its sectors twice, so rows of 4 or 16 bits permute their 16-byte pieces instead.
  static constexpr int PADDED_WORDS = ceil_div(ROW_WORDS, 8) * 8 + (F::BITS == 8 ? 8 : 4);
  static constexpr int PITCH = F::BITS == 4 || DENSE ? ROW_WORDS : PADDED_WORDS;
  static DEVICE u32 permuted(u32 slot, u32 word) {
    if constexpr (F::BITS == 4) return word ^ (slot % 8 * ROW_WORDS / 32 * 4);
    if constexpr (DENSE) return word ^ (slot % 2 * 16);
    return word;
  }

  // Whether the scales go into the MMA's operands. An MMA spans two groups of 16, but their scaled codes are exact in H.
  static constexpr bool FOLDED = !PRECISE || F::GROUP < 32 || DENSE;
  static constexpr bool SUMS_X = !FOLDED && F::BIASED;
  static constexpr int CHUNKS = F::GROUP >= 64 ? 2 : 1;  // Runs of 32 codes that share one scale.
  static constexpr u32 ONES = pair_of_power<H>(0);

  struct alignas(128) Shared {
    u32 codes[ROWS][PITCH];
    Vector<u32, 2> scale_bias[GROUPS][ROWS + 2];  // Two floats, or two pairs if FOLDED.
  };

  Vector<u32, WORDS> codes[LOADS] = {};
  typename F::Scale scales[math::max(SCALE_LOADS, 1)] = {}, biases[math::max(SCALE_LOADS, 1)] = {};

  // The row behind sums[tile][...][2 * half + ...]. A lane's rows are consecutive, so it can store them as a vector.
  static DEVICE int row_of(int tile, int half) { return threadIdx.x % 32 / 4 * 2 * MMA_TILES + 2 * tile + half; }
  static DEVICE u32 slot_of(u32 row) { return row % (2 * MMA_TILES) * 8 + row / (2 * MMA_TILES); }

  // Where one of a lane's loads falls. Its offset is `varying` + `fixed`, of which only the first needs a register.
  struct Coords {
    int row;
    u32 column, varying, fixed, slot;
  };

  // The i-th load, when the warp walks rows of COUNT items, `pitch` apart, from column `first`. Where COUNT divides 32,
  // all of a lane's loads share one address register.
  template <u32 COUNT> static DEVICE Coords coords_of(u32 i, u32 pitch, u32 first) {
    const u32 skipped = 32 % COUNT ? 0 : 32 * i;
    const u32 at = threadIdx.x % 32 + 32 * i - skipped;
    const u32 column = first + at % COUNT;
    const u32 row = at / COUNT, more_rows = skipped / COUNT;  // They share no bits.
    return {int(row + more_rows), column, row * pitch + column, more_rows * pitch, slot_of(row) + slot_of(more_rows)};
  }

  // The place in shared memory of the codes at `at`, whose column counts loads from the tile's first.
  static DEVICE u32* codes_at(Shared& shared, const Coords& at) {
    return &shared.codes[at.slot][permuted(at.slot, WORDS * at.column)];
  }

  // Rows from `rows` on are left as they are, and give sums that nobody stores. Columns past K read as zero.
  DEVICE void fetch(const Weights<F>& w, int rows, u32 k) {
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const Coords at = coords_of<ROW_WORDS / WORDS>(i, K_WORDS / WORDS, k / 32 * F::BITS / WORDS);
      const auto* from = reinterpret_cast<const Vector<u32, WORDS>*>(w.codes) + at.varying + at.fixed;
      if (RAGGED) codes[i] = {};
      if (at.row < rows && (!RAGGED || at.column < K_WORDS / WORDS)) codes[i] = load_once<WORDS>(from);
    }
    UNROLL for (int i = 0; i < SCALE_LOADS; ++i) {
      const Coords at = coords_of<GROUPS>(i, K_GROUPS, k / F::GROUP);
      if (RAGGED) scales[i] = biases[i] = {};
      if (at.row < rows && (!RAGGED || at.column < K_GROUPS)) {
        scales[i] = (w.scales + at.varying)[at.fixed];
        if constexpr (F::BIASED) biases[i] = (w.biases + at.varying)[at.fixed];
      }
    }
  }

  DEVICE void commit(Shared& shared) const {
    __syncwarp();
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const Coords at = coords_of<ROW_WORDS / WORDS>(i, 0, 0);
      if (at.row < ROWS) *reinterpret_cast<Vector<u32, WORDS>*>(codes_at(shared, at)) = codes[i];
    }
    UNROLL for (int i = 0; i < SCALE_LOADS; ++i) {
      const Coords at = coords_of<GROUPS>(i, 0, 0);
      if (at.row >= ROWS) break;
      shared.scale_bias[at.column][at.slot] = widened(scales[i], biases[i]);
    }
    __syncwarp();
  }

  static DEVICE Vector<u32, 2> widened(typename F::Scale scale, typename F::Scale bias) {
    const auto encode = [](float value) { return FOLDED ? twice(H(value).bits) : __float_as_uint(value); };
    float offset = 0.0f;
    if constexpr (F::BIASED) offset = PAIRING == LIFTED ? fmaf(F::scale(scale), -LIFT<H>, bias) : float(bias);
    return {encode(F::scale(scale)), encode(offset)};
  }

  // The MMA's A operands for a run of codes that share their scales: two for each chunk of 32.
  struct Fragments {
    u32 a[MMA_TILES][2 * CHUNKS][4];
    Vector<u32, 2> scale_bias[MMA_TILES][2];

    // Decode chunk `first` + c. IN_ORDER gives the MMA's own order along K, for activations that lanes do not read.
    template <bool IN_ORDER> DEVICE void decode(const Shared& shared, int first, int c) {
      const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
      UNROLL for (int r = 0; r < 2 * MMA_TILES; ++r) {
        const int tile = r / 2, half = r % 2;
        const u32* words = shared.codes[8 * r + g] + permuted(g, (first + c) * F::BITS);
        u32 pairs[4];
        if constexpr (DENSE) {
          const Words4 unit = reinterpret_cast<const Words4*>(words)[t];
          UNROLL for (int i = 0; i < 4; ++i) pairs[i] = unit.at[i];
        } else {
          const u64 unit = IN_ORDER ? read_across_units<F::BITS>(words, t) : read_unit<F::BITS>(words, t);
          F::template codes<H, PAIRING>(unit, pairs);
        }
        UNROLL for (int i = 0; i < 4; ++i) {
          u32 code = 32 * first;
          if constexpr (F::GROUP < 32) code += 8 * (IN_ORDER ? i : t);
          const auto group = shared.scale_bias[code / F::GROUP][8 * r + g];
          scale_bias[tile][half] = group;
          if constexpr (FOLDED && !DENSE) pairs[i] = pair_fma<H>(pairs[i], group.at[0], group.at[1]);
          a[tile][2 * c + i / 2][2 * (i % 2) + half] = pairs[i];
        }
      }
    }

    // Add one tile's PRECISE `part`. `x_sum` is the activations' product with ONES, which the bias multiplies.
    DEVICE void scale(int tile, const float (&part)[4], const float (&x_sum)[4], float (&sums)[4]) const {
      UNROLL for (int i = 0; i < 4; ++i) {
        const auto group = scale_bias[tile][i / 2];
        sums[i] = fmaf(part[i], FOLDED ? 1.0f : __uint_as_float(group.at[0]), sums[i]);
        if constexpr (SUMS_X) sums[i] = fmaf(x_sum[i % 2], __uint_as_float(group.at[1]), sums[i]);
      }
    }
  };

  // Add the committed tile's product with the first USED x 8 columns. `x(j, chunk)` gives this lane's eight
  // activations: column 8j + g, from 32 * chunk + 8t. The lane's sums are those of columns 8j + 2t and 8j + 2t + 1.
  template <int USED, int ALL, class X>
  static DEVICE void multiply(const Shared& shared, X x, float (&sums)[MMA_TILES][ALL][4]) {
    const u32 ones[4] = {ONES, ONES, ONES, ONES};
    UNROLL for (int first = 0; first < DEPTH / 32; first += CHUNKS) {
      Fragments w;
      UNROLL for (int c = 0; c < CHUNKS; ++c) w.template decode<false>(shared, first, c);
      UNROLL for (int j = 0; j < USED; ++j) {
        float part[MMA_TILES][4] = {}, x_sum[4] = {};
        UNROLL for (int c = 0; c < CHUNKS; ++c) {
          const Words4 b = x(j, first + c);
          UNROLL for (int h = 0; h < 2; ++h) {
            UNROLL for (int tile = 0; tile < MMA_TILES; ++tile) {
              mma<H>(PRECISE ? part[tile] : sums[tile][j], w.a[tile][2 * c + h], b.at[2 * h], b.at[2 * h + 1]);
            }
            if constexpr (SUMS_X) mma<H>(x_sum, ones, b.at[2 * h], b.at[2 * h + 1]);
          }
        }
        if constexpr (PRECISE) {
          UNROLL for (int tile = 0; tile < MMA_TILES; ++tile) w.scale(tile, part[tile], x_sum, sums[tile][j]);
        }
      }
    }
  }

  // The same on Hopper, for four warps at once. The tensor cores read x from shared memory themselves, and work
  // while the next chunk is decoded. `x` has one tile for each 64 of K, laid out as `wgmma` needs.
  template <int USED, int ALL>
  static DEVICE void multiply_wgmma(const Shared& shared, const Words4 (*x)[8 * ALL][8], float (&sums)[MMA_TILES][ALL][4]) {
    const u32 ones[4] = {ONES, ONES, ONES, ONES};
    UNROLL for (int first = 0; first < DEPTH / 32; first += CHUNKS) {
      Fragments w;
      float part[MMA_TILES][ALL][4], x_sum[ALL][4];
      UNROLL for (int c = 0; c < CHUNKS; ++c) {
        w.template decode<true>(shared, first, c);
        wgmma_fence();
        UNROLL for (int h = 2 * c; h < 2 * c + 2; ++h) {
          const int step = 2 * first + h;  // Of 16 along K.
          const Words4* b = &x[step / 4][0][step % 4 * 2];
          UNROLL for (int tile = 0; tile < MMA_TILES; ++tile) {
            wgmma<H, USED>(PRECISE ? part[tile] : sums[tile], w.a[tile][h], b, !PRECISE || h > 0);
          }
          if constexpr (SUMS_X) wgmma<H, USED>(x_sum, ones, b, h > 0);
        }
        wgmma_commit_and_wait<1>();
      }
      if (!PRECISE && first + CHUNKS < DEPTH / 32) continue;
      wgmma_commit_and_wait<0>();
      if constexpr (SUMS_X) wgmma_pin<USED>(x_sum);
      UNROLL for (int tile = 0; tile < MMA_TILES; ++tile) {
        wgmma_pin<USED>(PRECISE ? part[tile] : sums[tile]);
        if constexpr (PRECISE) {
          UNROLL for (int j = 0; j < USED; ++j) w.scale(tile, part[tile][j], x_sum[j], sums[tile][j]);
        }
      }
    }
  }
};
