// A matrix in shared memory, as the right side of products on the tensor cores. It is laid out for `wgmma`.
#include "types.cuh"

template <class H, int ROWS, int WIDTH, bool HOPPER> struct Tile {
  static constexpr int UNITS = WIDTH / 8;
  Words4 panels[ceil_div(WIDTH, 64)][ROWS][8];

  // Start copying a contiguous matrix, which may begin between two vector boundaries. Rows from `rows` on are zero.
  template <int THREADS> DEVICE void request(const H* from, int rows) {
    if (is_aligned(from, 16)) {
      const int row = threadIdx.x % THREADS / 8, number = threadIdx.x % 8;
      Words4* to = &unit(row, number);
      from += row * WIDTH + 8 * number, rows -= row;
      UNROLL for (int down = 0; down < ROWS; down += THREADS / 8) {
        UNROLL for (int across = 0; across < UNITS; across += 8) {
          if (row + down >= ROWS || number + across >= UNITS) continue;
          cp_async(to + across * ROWS + 8 * down, from + down * WIDTH + 8 * across, down < rows);
        }
      }
      return;
    }
    _Pragma("unroll 1") for (u32 i = threadIdx.x; i < ROWS * WIDTH; i += THREADS) {
      reinterpret_cast<u16*>(&unit(i / WIDTH, i % WIDTH / 8))[i % 8] = int(i / WIDTH) < rows ? from[i].bits : 0;
    }
  }

  // d = a * transpose(this), for each warp's 16 rows.
  DEVICE void times_rows(float (&d)[ROWS / 8][4], const u32 (&a)[WIDTH / 16][4]) {
    if constexpr (HOPPER) wgmma_fence();
    UNROLL for (int k = 0; k < WIDTH / 16; ++k) {
      if constexpr (HOPPER) {
        wgmma<H, ROWS / 8>(d, a[k], &panels[k / 4][0][k % 4 * 2], k);
      } else {
        const u32 lane = threadIdx.x % 32;
        UNROLL for (int j = 0; j < ROWS / 8; j += 2) {
          if (k == 0) UNROLL for (int i = 0; i < 8; ++i) d[j + i / 4][i % 4] = 0;
          two_products<false>(d[j], d[j + 1], a[k], unit(8 * j + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        }
      }
    }
    finish(d);
  }

  // d += a * this, with the columns in parts of N.
  template <int PARTS, int N> DEVICE void times_columns(float (&d)[PARTS][N][4], const u32 (&a)[ROWS / 16][4]) {
    if constexpr (HOPPER) wgmma_fence();
    UNROLL for (int k = 0; k < ROWS / 16; ++k) {
      UNROLL for (int part = 0; part < PARTS; ++part) {
        if constexpr (HOPPER) {
          wgmma<H, N, 8 * ROWS>(d[part], a[k], panels[part * N / 8][16 * k], true);
        } else {
          const u32 lane = threadIdx.x % 32;
          UNROLL for (int j = 0; j < N; j += 2) {
            two_products<true>(d[part][j], d[part][j + 1], a[k], unit(16 * k + lane % 16, part * N + j + lane / 16));
          }
        }
      }
    }
    UNROLL for (auto& part : d) finish(part);
  }

 private:
  template <int N> static DEVICE void finish(float (&d)[N][4]) {
    if constexpr (HOPPER) wgmma_commit_and_wait<0>(), wgmma_pin<N>(d);
  }

  DEVICE Words4& unit(u32 row, u32 number) { return panels[number / 8][row][number % 8 ^ row % 8]; }

  template <bool TRANS> static DEVICE void two_products(float (&d0)[4], float (&d1)[4], const u32 (&a)[4], const Words4& row) {
    const Words4 b = ldmatrix<TRANS>(&row);
    mma<H>(d0, a, b.at[0], b.at[1]), mma<H>(d1, a, b.at[2], b.at[3]);
  }
};
