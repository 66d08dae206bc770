// Copy a warp tile straight to shared memory, so that a warp can have SEVERAL in flight. One alone, and any on sm_75,
// goes through registers.
//
// Scales arrive as whole words, each in the place of its first scale, and `settle` then widens them.
#include "gemm/warp_tile.cuh"

// Unless the tile's rows are all WHOLE, those from `rows` on read as zero.
template <class F, class Tile, int ROWS, bool WHOLE, bool SEVERAL> struct AsyncTile {
  using Scale = typename F::Scale;
  using Shared = typename Tile::Shared;
  static constexpr bool ASYNC = SEVERAL && __CUDA_ARCH__ >= 800;

  // A bundle is the neighbouring scales that one word brings.
  static constexpr int BUNDLE = largest_power_dividing(Tile::K_GROUPS | Tile::GROUPS, 4 / sizeof(Scale));
  static constexpr int BUNDLE_BYTES = BUNDLE * sizeof(Scale);
  static constexpr int BUNDLES = Tile::GROUPS / BUNDLE, K_BUNDLES = Tile::K_GROUPS / BUNDLE;
  static constexpr int BUNDLE_LOADS = Tile::DENSE ? 0 : ceil_div(ROWS * BUNDLES, 32);
  static constexpr int PLANES = F::BIASED ? 2 : 1;

  // A piece is the codes that one copy brings.
  static constexpr u32 PIECES = Tile::ROW_WORDS / Tile::WORDS, K_PIECES = Tile::K_WORDS / Tile::WORDS;

  static DEVICE bool can_read(const Weights<F>& w) {
    return is_aligned(w.codes, 4 * Tile::WORDS) && is_aligned(w.scales, BUNDLE_BYTES) &&
           (!F::BIASED || is_aligned(w.biases, BUNDLE_BYTES));
  }

  // The tile starts at `row` and `k` of `w`.
  static DEVICE void request(Shared& shared, const Weights<F>& w, u32 row, int rows, u32 k) {
    if constexpr (ASYNC) {
      copy_codes(shared, w, row, rows, k);
      copy_scales(shared, w, row, rows, k);
    } else {
      Tile tile;
      tile.fetch(w.from_row(row), rows, k);
      tile.commit(shared);
    }
  }

  static DEVICE void copy_codes(Shared& shared, const Weights<F>& w, u32 row, int rows, u32 k) {
    const u32 piece = k / 32 * F::BITS / Tile::WORDS;
    UNROLL for (int i = 0; i < Tile::LOADS; ++i) {
      const auto at = Tile::template coords_of<PIECES>(i, K_PIECES, 0);
      if (ROWS * PIECES % 32 && at.row >= ROWS) break;
      const void* from = row_address(w.codes, row * K_PIECES + piece + at.varying + at.fixed, 4 * Tile::WORDS);
      const bool valid = (WHOLE || at.row < rows) && (!Tile::RAGGED || piece + at.column < K_PIECES);
      cp_async_streaming<Tile::WORDS>(Tile::codes_at(shared, at), from, valid);
    }
  }

  static DEVICE void copy_scales(Shared& shared, const Weights<F>& w, u32 row, int rows, u32 k) {
    const u32 bundle = k / F::GROUP / BUNDLE;
    UNROLL for (int plane = 0; plane < PLANES; ++plane) {
      UNROLL for (int i = 0; i < BUNDLE_LOADS; ++i) {
        const auto at = Tile::template coords_of<BUNDLES>(i, K_BUNDLES, 0);
        if (ROWS * BUNDLES % 32 && at.row >= ROWS) continue;
        const u32 offset = row * K_BUNDLES + bundle + at.varying + at.fixed;
        const void* from = row_address(plane ? w.biases : w.scales, offset, BUNDLE_BYTES);
        if constexpr (BUNDLE_BYTES < 4) from = reinterpret_cast<const void*>(reinterpret_cast<u64>(from) & ~3ull);
        const bool valid = (WHOLE || at.row < rows) && (!Tile::RAGGED || bundle + at.column < K_BUNDLES);
        cp_async_streaming<1>(&shared.scale_bias[BUNDLE * at.column][at.slot].at[plane], from, valid);
      }
    }
  }

  // After this thread's copies have landed. Tiles start a multiple of four rows into `w`, so the row does not matter.
  static DEVICE void settle(Shared& shared, const Weights<F>& w, u32 k) {
    if constexpr (!ASYNC) return;
    UNROLL for (int i = 0; i < BUNDLE_LOADS; ++i) {
      const auto at = Tile::template coords_of<BUNDLES>(i, K_BUNDLES, 0);
      if (ROWS * BUNDLES % 32 && at.row >= ROWS) break;
      const auto words = shared.scale_bias[BUNDLE * at.column][at.slot];
      const u32 offset = (k / F::GROUP / BUNDLE + at.varying + at.fixed) * BUNDLE_BYTES;
      UNROLL for (int j = 0; j < BUNDLE; ++j) {
        const auto pick = [&](u32 word, const Scale* base) {
          const u32 first_byte = BUNDLE_BYTES < 4 ? (u32(reinterpret_cast<u64>(base)) + offset) % 4 : 0;
          return from_bits<Scale>(word >> 8 * (first_byte + j * sizeof(Scale)));
        };
        const Scale scale = pick(words.at[0], w.scales), bias = pick(words.at[1], w.biases);
        shared.scale_bias[BUNDLE * at.column + j][at.slot] = Tile::widened(scale, bias);
      }
    }
    __syncwarp();
  }
};
