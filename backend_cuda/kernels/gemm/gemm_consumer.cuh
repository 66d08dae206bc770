// gemm.cu's consumer warpgroups: they decode weights into registers, multiply them with x, and store the results.
//
// The weights are wgmma's A operand and the tokens its N, so few tokens cost little. A step is 32 of K. Each BATCH of
// steps is decoded while the tensor cores work on the one before.
#include "gemm/gemm_dense.cuh"

// The same value in every lane. Knowing that, the compiler keeps wgmma's descriptors in uniform registers.
DEVICE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

// The thread's own value. The compiler then keeps it in a register, rather than work it out again in each stage.
DEVICE u32 kept(u32 value) { return __shfl_xor_sync(ALL_LANES, value, 0); }

DEVICE u32 own_quad() { return (threadIdx.x - PRODUCERS) / 4; }

// One thread's weights for a stage, on their way from shared memory to wgmma.
template <class Format> struct StageWeights {
  using Decoder = typename Format::template Rounded<H>;
  static constexpr u32 STEPS = DEPTH / 32;
  static constexpr u32 GROUPS = INTERLEAVED_X ? 1 : math::max(32 / Format::GROUP, 1);  // In a lane's part of a step.
  static constexpr u32 LOAD_WORDS = Format::BITS % 4 == 0 ? 4 : Format::BITS % 2 == 0 ? 2 : 1;

  const Stage& stage;
  const Window& window;
  const u32 quad, lane_in_quad;
  const u32 first_group;  // The stage's first in the window.
  const u32 first_row;    // The thread's first in the stack.
  u32 words[STEPS][THREAD_ROWS][Format::BITS];
  Scale scales[STEPS][THREAD_ROWS][GROUPS][SCALE_PLANES];
  Decoder decoders[THREAD_ROWS][GROUPS];

  DEVICE StageWeights(const Stage& stage, const Window& window, u32 quad, u32 lane_in_quad, u32 first_group, u32 first_row)
      : stage(stage), window(window), quad(quad), lane_in_quad(lane_in_quad), first_group(first_group), first_row(first_row) {}

  DEVICE void load_batch(u32 first_step) {
    UNROLL for (u32 step = first_step; step < math::min(first_step + BATCH, STEPS); ++step) {
      UNROLL for (u32 r = 0; r < THREAD_ROWS; ++r) {
        load_codes(step, r);
        if (starts_group(step)) load_scales(step, r);
      }
    }
  }

  // Make the A operands of the step's two halves.
  DEVICE void decode(u32 step, u32 (&a)[2][WGMMA_TILES][4]) {
    UNROLL for (u32 r = 0; r < THREAD_ROWS; ++r) {
      UNROLL for (u32 i = 0; i < GROUPS; ++i) {
        if constexpr (SUMMED_X) {
          decoders[r][i] = Decoder(1.0f, 0.0f);
        } else if (starts_group(step)) {
          decoders[r][i] = Decoder(scales[step][r][i][0], scales[step][r][i][SCALE_PLANES - 1]);
        }
      }
      UNROLL for (u32 unit = 0; unit < 4; ++unit) {
        const Decoder& decoder = decoders[r][unit * GROUPS / 4];
        u32& pair = a[unit / 2][r / 2][unit % 2 * 2 + r % 2];
        if constexpr (INTERLEAVED_X) {
          pair = decoder.apart(words[step][r][0], unit);
        } else {
          pair = decoder.pair(read_unit<Format::BITS>(words[step][r], unit), lane_in_quad);
        }
      }
    }
  }

 private:
  static DEVICE bool starts_group(u32 step) { return 32 * step % math::max(Format::GROUP, INTERLEAVED_X ? 64 : 32) == 0; }

  template <u32 COUNT> DEVICE Vector<u32, COUNT> load_words(u32 r, u32 word) const {
    const Words4& piece = stage.codes[r][quad][swizzled_piece(word / 4, quad)];
    return *reinterpret_cast<const Vector<u32, COUNT>*>(&piece.at[word % 4]);
  }

  // With x interleaved, a lane has a word of its own for each of two steps. Otherwise it needs a part of every word.
  DEVICE void load_codes(u32 step, u32 r) {
    if constexpr (INTERLEAVED_X) {
      if (step % 2) return;
      const auto loaded = load_words<2>(r, 4 * step + 2 * lane_in_quad);
      UNROLL for (u32 i = 0; i < 2; ++i) words[step + i][r][0] = loaded.at[i];
    } else {
      UNROLL for (u32 i = 0; i < Format::BITS; i += LOAD_WORDS) {
        const auto loaded = load_words<LOAD_WORDS>(r, step * Format::BITS + i);
        UNROLL for (u32 j = 0; j < LOAD_WORDS; ++j) words[step][r][i + j] = loaded.at[j];
      }
    }
  }

  DEVICE void load_scales(u32 step, u32 r) {
    const u32 lane_group = INTERLEAVED_X && Format::GROUP < 64 ? 16 * lane_in_quad / Format::GROUP : 0;
    UNROLL for (u32 plane = 0; plane < SCALE_PLANES; ++plane) {
      const u8* bytes = window.bytes[plane][r][quad] + window_offset(first_row + weight_row_of(r % THREAD_COLUMNS));
      const Scale* row = reinterpret_cast<const Scale*>(bytes) + first_group + lane_group;
      UNROLL for (u32 i = 0; i < GROUPS; ++i) scales[step][r][i][plane] = row[32 * step / Format::GROUP + i];
    }
  }
};

struct Consumer {
  Shared& shared;
  Cursors at;
  const u32 quad = kept(own_quad()), lane_in_quad = kept(threadIdx.x % 4);

  DEVICE explicit Consumer(Shared& shared) : shared(shared) {}

  // `finish(first, second, column, expert)` turns sums into a result.
  template <class Finish> DEVICE void run(OUT* out, u32 out_width, Finish finish) {
    _Pragma("unroll 1") for (;; at.assignment.advance()) {
      at.assignment.wait_until_full(shared.assignment_ring);
      const Assignment& assignment = shared.assignments[at.assignment.slot];
      const u32 tokens = uniform(assignment.tile.tokens);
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
    if constexpr (DENSE) {
      multiply_dense<WIDTH>(assignment, sums);
    } else {
      multiply<WIDTH, Format>(assignment.tile, sums);
    }
    UNROLL for (u32 i = 0; i < WGMMA_TILES; ++i) wgmma_pin<WIDTH / 8>(sums[i]);
    store<WIDTH>(assignment, tokens, sums, out, out_width, finish);
  }

  template <u32 WIDTH> DEVICE void multiply_dense(const Assignment& assignment, Accumulators<WIDTH>& sums) {
    DenseProducts<WIDTH> products(quad, lane_in_quad);
    const u32 stages = uniform(assignment.tile.end_stage - assignment.tile.first_stage);
    _Pragma("unroll 1") for (u32 i = 0; i < stages; ++i, at.stage.advance()) {
      at.stage.wait_until_full(shared.stage_ring);
      products.add(shared.stages[at.stage.slot], assignment, sums);
      shared.stage_ring.release(at.stage.slot);
    }
  }

  template <u32 WIDTH, class Format> DEVICE void multiply(const OutputTile& tile, Accumulators<WIDTH>& sums) {
    const u32 first_stage = uniform(tile.first_stage), end_stage = uniform(tile.end_stage);
    const u32 first_row = tile.weight_row + weight_row_of(own_quad() * THREAD_COLUMNS);
    Accumulators<WIDTH> group_sums;
    _Pragma("unroll 1") for (u32 k_stage = first_stage; k_stage < end_stage; ++k_stage) {
      at.stage.wait_until_full(shared.stage_ring);  // The copies have landed by then, so wgmma needs no proxy fence.
      const Stage& stage = shared.stages[at.stage.slot];
      const u32 first_group = k_stage % WINDOW_STAGES * DEPTH / Format::GROUP;
      StageWeights<Format> weights(stage, shared.windows[at.window.slot], quad, lane_in_quad, first_group, first_row);
      weights.load_batch(0);
      if constexpr (SUMMED_X) {
        add_group<WIDTH>(weights, sums, group_sums);
      } else {
        UNROLL for (u32 step = 0; step < DEPTH / 32; step += BATCH) {
          if (step > 0 && 32 * step == K % DEPTH && k_stage == K_STAGES - 1) break;
          start_batch<WIDTH>(weights, step, sums);
          weights.load_batch(step + BATCH);
          wgmma_wait<1>();
        }
        wgmma_wait<0>();  // A batch that runs on into the next turn makes the compiler serialize wide ones.
      }
      shared.stage_ring.release(at.stage.slot);
      at.stage.advance();
      if ((k_stage + 1) % WINDOW_STAGES == 0 || k_stage + 1 == end_stage) {
        shared.window_ring.release(at.window.slot);
        at.window.advance();
      }
    }
  }

  template <u32 WIDTH, class Weights>
  static DEVICE void add_group(Weights& weights, Accumulators<WIDTH>& sums, Accumulators<WIDTH>& group_sums) {
    static_assert(32 * BATCH == DEPTH || !SUMMED_X);
    start_batch<WIDTH>(weights, 0, group_sums);
    wgmma_wait<0>();
    wgmma_pin<WIDTH / 8>(group_sums[0]);
    UNROLL for (u32 run = 0; run < WIDTH / 8; ++run) {
      const auto x_sums = *reinterpret_cast<const Vector<float, 2>*>(&weights.stage.x_sums[8 * run + 2 * weights.lane_in_quad]);
      UNROLL for (u32 i = 0; i < 4; ++i) {
        const Scale* group = weights.scales[0][i / 2][0];
        float& sum = sums[0][run][i];
        sum = fmaf(group[0], group_sums[0][run][i], fmaf(group[SCALE_PLANES - 1], x_sums.at[i % 2], sum));
      }
    }
  }

  template <u32 WIDTH, class Weights>
  static DEVICE void start_batch(Weights& weights, u32 first_step, Accumulators<WIDTH>& sums) {
    u32 a[BATCH][2][WGMMA_TILES][4];
    UNROLL for (u32 i = 0; i < BATCH; ++i) weights.decode(first_step + i, a[i]);
    UNROLL for (u32 half = 0; half < 2 * BATCH; ++half) {
      UNROLL for (u32 i = 0; i < WGMMA_TILES; ++i) wgmma_pin(a[half / 2][half % 2][i]);
    }
    wgmma_fence();
    UNROLL for (u32 turn = 0; turn < 2 * BATCH * X_PARTS; ++turn) {
      const u32 half = turn % (2 * BATCH), part = X_PARTS - 1 - turn / (2 * BATCH), k = 32 * first_step + 16 * half;
      const u32 offset = (k / 64 * X_PARTS + part) * TOKENS * 8 + k % 64 / 8;
      UNROLL for (u32 i = 0; i < WGMMA_TILES; ++i) {
        wgmma<H, WIDTH / 8>(sums[i], a[half / 2][half % 2][i], &weights.stage.x[0][0][0], !SUMMED_X || turn, offset);
      }
    }
    wgmma_commit();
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
    float weight_scales[THREAD_ROWS];
    if constexpr (SCALED_WEIGHTS) {
      UNROLL for (u32 r = 0; r < THREAD_ROWS; ++r) weight_scales[r] = assignment.weight_scales[r][own_quad()];
    }
    UNROLL for (u32 run = 0; run < WIDTH / 8; ++run) {
      const u32 first_token = 8 * run + threadIdx.x % 4 * 2;
      const auto out_rows = *reinterpret_cast<const Vector<u32, 2>*>(&assignment.out_rows[first_token]);
      UNROLL for (u32 odd = 0; odd < 2; ++odd) {
        const auto sum = [&](u32 r) {
          float value = sums[r / 2][run][r % 2 * 2 + odd];
          if constexpr (!DENSE) value *= ROUNDED_GAIN<H>;
          if constexpr (SCALED_WEIGHTS) value *= weight_scales[r];
          if constexpr (X_PARTS > 1) value *= assignment.x_scales[first_token + odd];
          return value;
        };
        float values[THREAD_COLUMNS];
        UNROLL for (u32 c = 0; c < THREAD_COLUMNS; ++c) {
          const u32 column = tile.out_column + weight_row_of(first_column) + weight_row_of(math::min(c, columns - 1));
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
