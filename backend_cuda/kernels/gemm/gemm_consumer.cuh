// gemm.cu's consumer warpgroups: they decode weights into registers, multiply them with x, and store the results.
//
// The weights are wgmma's A operand and the tokens its N, so few tokens cost little. A step is 32 of K, and each is
// decoded while the tensor cores work on the one before.
#include "gemm/gemm_shared.cuh"

using Decoder = Format::Rounded<H>;
template <u32 WIDTH> using Accumulators = float[WGMMA_TILES][WIDTH / 8][4];

// The same value in every lane. Knowing that, the compiler keeps wgmma's descriptors in uniform registers.
DEVICE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

// The thread's own value. The compiler then keeps it in a register, rather than work it out again in each stage.
DEVICE u32 kept(u32 value) { return __shfl_xor_sync(ALL_LANES, value, 0); }

DEVICE u32 own_quad() { return (threadIdx.x - PRODUCERS) / 4; }

using Decoders = Decoder[THREAD_ROWS][math::max(32 / Format::GROUP, 1)];

// One thread's weights for a step, on their way from shared memory to wgmma.
struct StepWeights {
  static constexpr u32 GROUPS = math::max(32 / Format::GROUP, 1);
  static constexpr u32 LOAD_WORDS = Format::BITS % 4 == 0 ? 4 : Format::BITS % 2 == 0 ? 2 : 1;

  u32 words[THREAD_ROWS][Format::BITS];
  Scale scales[THREAD_ROWS][GROUPS][SCALE_PLANES];

  static DEVICE bool starts_group(u32 step) { return 32 * step % Format::GROUP == 0; }

  // `first_group` is the stage's first in the window, and `first_row` the thread's first in the stack.
  DEVICE void load(const Stage& stage, const Window& window, u32 quad, u32 first_group, u32 first_row, u32 step) {
    UNROLL for (u32 r = 0; r < THREAD_ROWS; ++r) {
      UNROLL for (u32 i = 0; i < Format::BITS; i += LOAD_WORDS) {
        const u32 word = step * Format::BITS + i;
        const Words4& piece = stage.codes[r][quad][swizzled_piece(word / 4, quad)];
        const auto loaded = *reinterpret_cast<const Vector<u32, LOAD_WORDS>*>(&piece.at[word % 4]);
        UNROLL for (u32 j = 0; j < LOAD_WORDS; ++j) words[r][i + j] = loaded.at[j];
      }
      if (!starts_group(step)) continue;
      UNROLL for (u32 plane = 0; plane < SCALE_PLANES; ++plane) {
        const u8* bytes = window.bytes[plane][r][quad] + window_offset(first_row + r % THREAD_COLUMNS);
        const Scale* row = reinterpret_cast<const Scale*>(bytes) + first_group;
        UNROLL for (u32 i = 0; i < GROUPS; ++i) scales[r][i][plane] = row[32 * step / Format::GROUP + i];
      }
    }
  }

  // Make the A operands of the step's two halves.
  DEVICE void decode(u32 step, u32 lane_in_quad, Decoders& decoders, u32 (&a)[2][WGMMA_TILES][4]) {
    UNROLL for (u32 r = 0; r < THREAD_ROWS; ++r) {
      UNROLL for (u32 i = 0; i < GROUPS; ++i) {
        if (starts_group(step)) decoders[r][i] = Decoder(scales[r][i][0], scales[r][i][SCALE_PLANES - 1]);
      }
      UNROLL for (u32 unit = 0; unit < 4; ++unit) {
        const u64 codes = read_unit<Format::BITS>(words[r], unit);
        a[unit / 2][r / 2][unit % 2 * 2 + r % 2] = decoders[r][unit * GROUPS / 4].pair(codes, lane_in_quad);
      }
    }
  }
};

struct Consumer {
  Shared& shared;
  Cursors at;
  const u32 quad = kept(own_quad()), lane_in_quad = kept(threadIdx.x % 4);
  int lead = 0;

  DEVICE explicit Consumer(Shared& shared) : shared(shared) {}

  // `finish(first, second, column, expert)` turns sums into a result.
  template <class Finish> DEVICE void run(OUT* out, u32 out_width, Finish finish) {
    if (SKEW) { if (uniform(threadIdx.x / 128) == 2) named_barrier_sync(1, 256); else lead = SKEW; }
    _Pragma("unroll 1") for (;; at.assignment.advance()) {
      at.assignment.wait_until_full(shared.assignment_ring);
      const Assignment& assignment = shared.assignments[at.assignment.slot];
      const u32 tokens = uniform(assignment.tile.tokens);
      if (SKEW && !tokens && lead > 0) named_barrier_arrive(1, 256);
      if (!tokens) return;
      run_narrowest<TOKENS>(assignment, tokens, out, out_width, finish);
      shared.assignment_ring.release(at.assignment.slot);
    }
  }

  // Use the narrowest wgmma that holds the tile's tokens. Each width has its own copy of `store` too, because the
  // compiler runs out of registers where they share their accumulators.
  template <u32 WIDTH, class Finish>
  DEVICE void run_narrowest(const Assignment& assignment, u32 tokens, OUT* out, u32 out_width, Finish finish) {
    if constexpr (WIDTH > TOKEN_STEP) {
      if (tokens <= WIDTH - TOKEN_STEP) return run_narrowest<WIDTH - TOKEN_STEP>(assignment, tokens, out, out_width, finish);
    }
    Accumulators<WIDTH> sums = {};
    multiply<WIDTH>(assignment.tile, sums);
    store<WIDTH>(assignment, tokens, sums, out, out_width, finish);
  }

  template <u32 WIDTH> DEVICE void multiply(const OutputTile& tile, Accumulators<WIDTH>& sums) {
    const u32 first_stage = uniform(tile.first_stage), end_stage = uniform(tile.end_stage);
    const u32 first_row = tile.weight_row + own_quad() * THREAD_COLUMNS;
    u32 previous_slot = 0;
    _Pragma("unroll 1") for (u32 k_stage = first_stage; k_stage < end_stage; ++k_stage) {
      at.stage.wait_until_full(shared.stage_ring);
      if (FENCE) fence_proxy_async();
      const Stage& stage = shared.stages[at.stage.slot];
      const Window& window = shared.windows[at.window.slot];
      const u32 first_group = k_stage % WINDOW_STAGES * DEPTH / Format::GROUP;
      StepWeights weights[DEPTH / 32];
      const auto load = [&](u32 first) {
        UNROLL for (u32 step = first; step < first + BATCH; ++step) {
          if (step < DEPTH / 32) weights[step].load(stage, window, quad, first_group, first_row, step);
        }
      };
      Decoders decoders;
      if (PREFETCH) load(0);
      UNROLL for (u32 first = 0; first < DEPTH / 32; first += BATCH) {
        if (first > 0 && 32 * first == K % DEPTH && k_stage == K_STAGES - 1) break;
        if (PREFETCH == 0) load(first);
        if (PREFETCH == 3) load(first + BATCH);
        u32 a[BATCH][2][WGMMA_TILES][4];
        UNROLL for (u32 i = 0; i < BATCH; ++i) weights[first + i].decode(first + i, lane_in_quad, decoders, a[i]);
        if (PREFETCH == 1) load(first + BATCH);
        UNROLL for (u32 j = 0; j < BATCH; ++j)
        UNROLL for (u32 i = 0; i < 2 * WGMMA_TILES; ++i) wgmma_pin(a[j][i % 2][i / 2]);
        wgmma_fence();
        UNROLL for (u32 step = first; step < first + BATCH; ++step)
        UNROLL for (u32 half = 0; half < 2; ++half) {
          const u32 offset = step / 2 * TOKENS * 8 + step % 2 * 4 + 2 * half;
          UNROLL for (u32 i = 0; i < WGMMA_TILES; ++i) wgmma<H, WIDTH / 8>(sums[i], a[step - first][half][i], &stage.x[0][0][0], true, offset);
        }
        wgmma_commit();
        if (PREFETCH == 2) load(first + BATCH);
        wgmma_wait<PENDING>();
        if (!DRAIN && first == 0) shared.stage_ring.release(previous_slot, k_stage > first_stage);
      }
      if (DRAIN) { if (PENDING) wgmma_wait<0>(); shared.stage_ring.release(at.stage.slot); }
      if ((k_stage + 1) % WINDOW_STAGES == 0 || k_stage + 1 == end_stage) {
        shared.window_ring.release(at.window.slot);
        at.window.advance();
      }
      if (SKEW && --lead == 0) named_barrier_arrive(1, 256);
      previous_slot = at.stage.slot;
      at.stage.advance();
    }
    if (!DRAIN) wgmma_wait<0>();
    UNROLL for (u32 i = 0; i < WGMMA_TILES; ++i) wgmma_pin<WIDTH / 8>(sums[i]);
    if (!DRAIN) shared.stage_ring.release(previous_slot);
  }

  // Of each eight tokens, lane t of a quad holds the sums of 2t and 2t + 1.
  template <u32 WIDTH, class Finish>
  static DEVICE void store(const Assignment& assignment, u32 tokens, const Accumulators<WIDTH>& sums, OUT* out,
                           u32 out_width, Finish finish) {
    const OutputTile tile = assignment.tile;
    const u32 first_column = own_quad() * THREAD_COLUMNS;
    if (first_column >= tile.columns) return;
    const u32 columns = WHOLE ? THREAD_COLUMNS : math::min(tile.columns - first_column, THREAD_COLUMNS);
    const u32 out_column = tile.out_column + first_column;
    UNROLL for (u32 run = 0; run < WIDTH / 8; ++run) {
      const u32 first_token = 8 * run + threadIdx.x % 4 * 2;
      const auto out_rows = *reinterpret_cast<const Vector<u32, 2>*>(&assignment.out_rows[first_token]);
      UNROLL for (u32 odd = 0; odd < 2; ++odd) {
        const auto sum = [&](u32 r) { return sums[r / 2][run][r % 2 * 2 + odd] * Decoder::GAIN; };
        float values[THREAD_COLUMNS];
        UNROLL for (u32 c = 0; c < THREAD_COLUMNS; ++c) {
          const u32 column = out_column + math::min(c, columns - 1);
          values[c] = finish(sum(c), sum(THREAD_ROWS - THREAD_COLUMNS + c), column, tile.expert);
        }
        OUT* to = (OUT*)row_address(out + out_column, out_rows.at[odd], out_width * sizeof(OUT));
        store_columns(to, values, columns, first_token + odd < tokens);
      }
    }
  }

  static DEVICE void store_columns(OUT* to, const float (&values)[THREAD_COLUMNS], u32 columns, bool wanted) {
    constexpr u32 WORDS = ceil_div(THREAD_COLUMNS * u32(sizeof(OUT)), 4u);
    if constexpr (WHOLE && THREAD_COLUMNS > 1) {
      Vector<u32, WORDS> words;
      UNROLL for (u32 i = 0; i < WORDS; ++i) {
        words.at[i] = same<OUT, float> ? __float_as_uint(values[i]) : round_pair<H>(values[2 * i], values[2 * i + 1]);
      }
      store_if(wanted, to, words);
    } else {
      UNROLL for (u32 c = 0; c < THREAD_COLUMNS; ++c) {
        if (wanted && c < columns) to[c] = values[c];
      }
    }
  }
};
