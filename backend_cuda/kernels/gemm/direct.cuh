// Copy a slab straight to shared memory, so that a warp can have SEVERAL in flight. One alone, and any on sm_75, goes
// through registers.
//
// Scales arrive as whole words, each in the place of its first scale, and `settle` then widens them.
#include "gemm/slab.cuh"

// Unless the slab's rows are all WHOLE, those from `rows` on read as zero.
template <class F, class Tile, int ROWS, bool WHOLE, bool SEVERAL> struct Direct {
  static constexpr bool ASYNC = SEVERAL && __CUDA_ARCH__ >= 800;
  using Scale = typename F::Scale;
  static constexpr int BOTH = Tile::K_GROUPS | Tile::GROUPS;
  static constexpr int SHARING = math::min(BOTH & -BOTH, int(4 / sizeof(Scale))), SCALE_BYTES = SHARING * sizeof(Scale);
  static constexpr int PIECES = Tile::ROW_WORDS / Tile::WORDS, SHARES = Tile::GROUPS / SHARING;
  static constexpr int SCALE_LOADS = ceil_div(ROWS * SHARES, 32), PLANES = !Tile::DENSE + F::BIASED;

  static DEVICE bool can_read(const Weights<F>& w) {
    return is_aligned(w.codes, 4 * Tile::WORDS) && is_aligned(w.scales, SCALE_BYTES) && (!F::BIASED || is_aligned(w.biases, SCALE_BYTES));
  }

  // The slab starts at `row` and `k` of `w`.
  static DEVICE void request(typename Tile::Shared& shared, const Weights<F>& w, u32 row, int rows, u32 k) {
    if constexpr (ASYNC) {
      start_copies(shared, w, row, rows, k);
    } else {
      Tile tile;
      tile.fetch(w.from_row(row), rows, k);
      tile.commit(shared);
    }
  }

  static DEVICE void start_copies(typename Tile::Shared& shared, const Weights<F>& w, u32 row, int rows, u32 k) {
    constexpr u32 K_PIECES = Tile::K_WORDS / Tile::WORDS, K_SHARES = Tile::K_GROUPS / SHARING;
    const u32 piece = k / 32 * F::BITS / Tile::WORDS, share = k / F::GROUP / SHARING;
    UNROLL for (int i = 0; i < Tile::LOADS; ++i) {
      const auto at = Tile::template place<PIECES>(i, K_PIECES, 0);
      if (ROWS * PIECES % 32 && at.row >= ROWS) break;
      const void* from = row_address(w.codes, row * K_PIECES + piece + at.varying + at.fixed, 4 * Tile::WORDS);
      const bool valid = (WHOLE || at.row < rows) && (!Tile::RAGGED || piece + at.column < K_PIECES);
      cp_async_streaming<Tile::WORDS>(&shared.codes[at.slot][Tile::permuted(at.slot, Tile::WORDS * at.column)], from, valid);
    }
    UNROLL for (int i = 0; i < SCALE_LOADS * PLANES; ++i) {
      const auto at = Tile::template place<SHARES>(i % SCALE_LOADS, K_SHARES, 0);
      if (ROWS * SHARES % 32 && at.row >= ROWS) continue;
      const void* from = row_address(i < SCALE_LOADS ? w.scales : w.biases, row * K_SHARES + share + at.varying + at.fixed, SCALE_BYTES);
      if constexpr (SCALE_BYTES < 4) from = reinterpret_cast<const void*>(reinterpret_cast<u64>(from) & ~3ull);
      const bool valid = (WHOLE || at.row < rows) && (!Tile::RAGGED || share + at.column < K_SHARES);
      cp_async_streaming<1>(&shared.scale_bias[SHARING * at.column][at.slot].at[i / SCALE_LOADS], from, valid);
    }
  }

  // After this thread's copies have landed. Slabs start a multiple of four rows into `w`, so the row does not matter.
  static DEVICE void settle(typename Tile::Shared& shared, const Weights<F>& w, u32 k) {
    if constexpr (!ASYNC) return;
    UNROLL for (int i = 0; i < SCALE_LOADS * !Tile::DENSE; ++i) {
      const auto at = Tile::template place<SHARES>(i, Tile::K_GROUPS / SHARING, 0);
      if (ROWS * SHARES % 32 && at.row >= ROWS) break;
      const auto words = shared.scale_bias[SHARING * at.column][at.slot];
      UNROLL for (int j = 0; j < SHARING; ++j) {
        const auto pick = [&](u32 word, const Scale* base) {
          const u32 start = u32(reinterpret_cast<u64>(base)) + (k / F::GROUP / SHARING + at.varying + at.fixed) * SCALE_BYTES;
          return from_bits<Scale>(word >> 8 * ((SCALE_BYTES < 4 ? start % 4 : 0) + j * sizeof(Scale)));
        };
        shared.scale_bias[SHARING * at.column + j][at.slot] = Tile::widened(pick(words.at[0], w.scales), pick(words.at[1], w.biases));
      }
    }
    __syncwarp();
  }
};
