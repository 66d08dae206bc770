// How gemm.cu's consumers multiply a stage of weights that are not quantized.
//
// For float32 results, x comes as the two f16 parts of split.cuh. Weights of another type than f16 are split here, in
// registers, with the scales that split.cu finds for their rows. The product of the two low parts is left out.
#include "gemm/gemm_shared.cuh"

template <u32 WIDTH> struct DenseProducts {
  static constexpr u32 STEPS = DEPTH / 16, WEIGHT_PARTS = sizeof(W) / 2;

  const u32 quad, lane_in_quad;
  Accumulators<WIDTH> stage_sums;

  DEVICE DenseProducts(u32 quad, u32 lane_in_quad) : quad(quad), lane_in_quad(lane_in_quad) {}

  // The tensor cores round each sum toward zero. So float32 takes a stage's sums apart, and adds them itself.
  DEVICE void add(const Stage& stage, const Assignment& assignment, Accumulators<WIDTH>& sums) {
    u32 a[WEIGHT_PARTS][STEPS][WGMMA_TILES][4];
    UNROLL for (u32 step = 0; step < STEPS; ++step) {
      UNROLL for (u32 tile = 0; tile < WGMMA_TILES; ++tile) {
        if constexpr (SCALED_WEIGHTS) {
          load_split(stage, assignment, step, tile, a[0][step][tile], a[WEIGHT_PARTS - 1][step][tile]);
        } else {
          load(stage, step, tile, a[0][step][tile]);
        }
        UNROLL for (u32 part = 0; part < WEIGHT_PARTS; ++part) wgmma_pin(a[part][step][tile]);
      }
    }
    wgmma_fence();
    if constexpr (X_PARTS == 1) {
      start(stage, a[0], 0, sums, true);
      wgmma_commit_and_wait<0>();
    } else {
      start(stage, a[0], 1, stage_sums, false);
      if constexpr (WEIGHT_PARTS == 2) start(stage, a[1], 0, stage_sums, true);
      start(stage, a[0], 0, stage_sums, true);
      wgmma_commit_and_wait<0>();
      wgmma_pin<WIDTH / 8>(stage_sums[0]);
      UNROLL for (u32 i = 0; i < WIDTH / 2; ++i) sums[0][i / 4][i % 4] += stage_sums[0][i / 4][i % 4];
    }
  }

 private:
  static DEVICE void start(const Stage& stage, const u32 (&a)[STEPS][WGMMA_TILES][4], u32 x_part,
                           Accumulators<WIDTH>& sums, bool add) {
    UNROLL for (u32 step = 0; step < STEPS; ++step) {
      const u32 offset = (step / 4 * X_PARTS + x_part) * TOKENS * 8 + step % 4 * 2;
      UNROLL for (u32 tile = 0; tile < WGMMA_TILES; ++tile) {
        wgmma<H, WIDTH / 8>(sums[tile], a[step][tile], &stage.x[0][0][0], add || step, offset);
      }
    }
  }

  DEVICE void load(const Stage& stage, u32 step, u32 tile, u32 (&a)[4]) const {
    const u32 lane = threadIdx.x % 32, row = quad / 8 * 8 + lane % 8;
    const u32 piece = swizzled_piece(2 * step + lane / 16, row);
    const Words4 words = ldmatrix<false>(&stage.codes[2 * tile + lane / 8 % 2][row][piece]);
    UNROLL for (u32 i = 0; i < 4; ++i) a[i] = words.at[i];
  }

  DEVICE void load_split(const Stage& stage, const Assignment& assignment, u32 step, u32 tile, u32 (&high)[4],
                         u32 (&low)[4]) const {
    UNROLL for (u32 i = 0; i < 4; ++i) {
      const u32 r = 2 * tile + i % 2, byte = (16 * step + i / 2 * 8 + 2 * lane_in_quad) * sizeof(W);
      const u8* piece = reinterpret_cast<const u8*>(&stage.codes[r][quad][swizzled_piece(byte / 16, quad)]);
      const auto pair = *reinterpret_cast<const Vector<W, 2>*>(piece + byte % 16);
      const float factor = inverse_of_power(assignment.weight_scales[r][quad]);
      const float first = pair.at[0] * factor, second = pair.at[1] * factor;
      const u32 rounded = high[i] = round_pair<H>(first, second);
      if constexpr (WEIGHT_PARTS == 2) {
        low[i] = round_pair<H>(first - from_bits<H>(rounded), second - from_bits<H>(rounded >> 16));
      }
    }
  }
};
