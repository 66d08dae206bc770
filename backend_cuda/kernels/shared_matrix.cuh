// A half-precision matrix in shared memory, and its products on the tensor cores.
//
// It is laid out for wgmma, in panels of 64 columns with the 128-byte swizzle, which also spares ldmatrix any bank
// conflict. The other operands are a warp's 16 rows in the fragments of `mma`. With WGMMA, four warps multiply
// together and in the background: call `begin_products` before, and `end_products` before reading the result.
#include "types.cuh"

// Its source has only FILLED columns. Zeros follow up to a multiple of 16, and any further columns hold anything.
template <class H, int ROWS, int WIDTH, int FILLED = WIDTH> struct alignas(1024) SharedMatrix {
  static constexpr int UNITS = WIDTH / 8;  // A unit is 16 bytes of a row.
  static constexpr int COPIED = ceil_div(FILLED, 16) * 16;
  Words4 panels[ceil_div(WIDTH, 64)][ROWS][8];

  DEVICE Words4& unit(u32 row, u32 number) { return panels[number / 8][row][(number % 8) ^ (row % 8)]; }

  // THREADS threads start to copy COUNT rows to `first_row` on, `pitch` apart at their source and zero from `valid` on.
  template <int THREADS, int COUNT = ROWS> DEVICE void request(const H* from, int pitch, int valid, int first_row = 0) {
    const auto address = [&](int row, int down, int column) {
      return static_cast<const H*>(row_address(from + column, row, pitch * sizeof(H))) + down * pitch;
    };
    gather<THREADS, COUNT>(address, is_aligned(from, 16), valid, first_row);
  }

  // The same for any rows: address(row, down, column) is that of an element of row + down, where `down` is a constant.
  template <int THREADS, int COUNT = ROWS, class Address>
  DEVICE void gather(Address address, bool aligned, int valid, int first_row = 0) {
    constexpr int ROWS_AT_ONCE = THREADS / 8;
    const int thread = threadIdx.x % THREADS;
    if (!aligned) {
      _Pragma("unroll 1") for (u32 i = thread; i < COUNT * COPIED; i += THREADS) {
        const int row = i / COPIED;
        const int column = i % COPIED;
        u16* to = reinterpret_cast<u16*>(&unit(first_row + row, column / 8));
        to[column % 8] = row < valid && column < FILLED ? address(row, 0, column)->bits : 0;
      }
      __threadfence();
      cp_async_wait_all();  // For its proxy fence. Now the stores are as visible as finished copies.
      return;
    }
    const int own_row = thread / 8;
    const int own_unit = thread % 8;
    UNROLL for (int down = 0; down < COUNT; down += ROWS_AT_ONCE) {
      if (COUNT % ROWS_AT_ONCE && own_row + down >= COUNT) break;
      const H* from = address(own_row, down, 8 * own_unit);
      Words4* to = &unit(first_row + own_row + down % 8, own_unit) + 8 * (down - down % 8);
      UNROLL for (int across = 0; across < COPIED / 8; across += 8) {
        if (COPIED % 64 && own_unit + across >= COPIED / 8) break;
        const bool is_filled = FILLED == COPIED || own_unit + across < FILLED / 8;
        cp_async(to + across * ROWS, from + 8 * across, is_filled && down < valid - own_row);
      }
    }
  }

  // The 16 x 16 block at row `first_row` and column 16 k, as the left side of a product.
  DEVICE void load_fragment(u32 (&a)[4], int first_row, int k) {
    const u32 lane = threadIdx.x % 32;
    const Words4 words = ldmatrix<false>(&unit(first_row + lane % 16, 2 * k + lane / 16));
    UNROLL for (int i = 0; i < 4; ++i) a[i] = words.at[i];
  }

  // d = a * transpose(the first 8 N rows), plus d if `add`.
  template <bool WGMMA, int N> DEVICE void multiply_transposed(float (&d)[N][4], const u32 (&a)[WIDTH / 16][4], bool add) {
    const u32 lane = threadIdx.x % 32;
    if (!WGMMA && !add) clear(d);
    UNROLL for (int k = 0; k < WIDTH / 16; ++k) {
      if constexpr (WGMMA) {
        wgmma<H, N>(d, a[k], columns(0, k), add || k);
      } else {
        UNROLL for (int j = 0; j < N; j += 2) {
          const Words4& row = unit(8 * j + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
          two_products<false>(d[j], d[j + 1], a[k], row);
        }
      }
    }
  }

  // d = (64 rows of a, from `first_row` on) * transpose(this), by wgmma.
  template <int A_ROWS>
  DEVICE void multiply_transposed(float (&d)[ROWS / 8][4], SharedMatrix<H, A_ROWS, WIDTH, FILLED>& a, int first_row) {
    UNROLL for (int k = 0; k < WIDTH / 16; ++k) wgmma_shared<H>(d, a.columns(first_row, k), columns(0, k), k);
  }

  // d = a * (the 16 rows from `first_row` on), plus d if `add`.
  template <bool WGMMA> DEVICE void multiply(float (&d)[UNITS][4], const u32 (&a)[4], int first_row, bool add) {
    if constexpr (WGMMA) {
      constexpr int PART = UNITS < 16 ? UNITS : UNITS % 16 ? 8 : 16;
      UNROLL for (int j = 0; j < UNITS; j += PART) {
        auto& part = reinterpret_cast<float(&)[PART][4]>(d[j]);
        wgmma<H, PART, 8 * ROWS>(part, a, panels[j / 8][first_row], add);
      }
    } else {
      const u32 lane = threadIdx.x % 32;
      if (!add) clear(d);
      UNROLL for (int j = 0; j < UNITS; j += 2) {
        two_products<true>(d[j], d[j + 1], a, unit(first_row + lane % 16, j + lane / 16));
      }
    }
  }

  // Where wgmma finds the 16 columns from 16 k on.
  DEVICE const Words4* columns(int first_row, int k) { return &panels[k / 4][first_row][k % 4 * 2]; }

 private:
  template <int N> static DEVICE void clear(float (&d)[N][4]) {
    UNROLL for (int i = 0; i < 4 * N; ++i) d[i / 4][i % 4] = 0;
  }

  template <bool TRANS> static DEVICE void two_products(float (&d0)[4], float (&d1)[4], const u32 (&a)[4], const Words4& row) {
    const Words4 b = ldmatrix<TRANS>(&row);
    mma<H>(d0, a, b.at[0], b.at[1]);
    mma<H>(d1, a, b.at[2], b.at[3]);
  }
};

template <bool WGMMA> DEVICE void begin_products() {
  if constexpr (WGMMA) wgmma_fence();
}

template <bool WGMMA, int N> DEVICE void end_products(float (&d)[N][4]) {
  if constexpr (WGMMA) {
    wgmma_commit_and_wait<0>();
    wgmma_pin<N>(d);
  }
}
