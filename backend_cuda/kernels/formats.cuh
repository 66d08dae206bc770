// The one decoder for each of MLX's weight formats.
//
// A row is a little-endian stream of BITS-wide codes, so a "unit" of 8 codes is BITS bytes. `codes<H>` turns a unit
// into four pairs of f16 or bf16, exactly. A weight is code * scale + bias, with one scale and bias per GROUP codes.
#include "types.cuh"

template <int BITS> DEVICE u64 read_unit(const u32* row, int unit) {
  if constexpr (BITS == 4) return row[unit];
  const int first = unit * BITS, last = first + BITS - 1;
  if constexpr (BITS < 3) return row[first / 4] >> 8 * (first % 4);
  return (row[first / 4] | u64(row[last / 4]) << 32) >> 8 * (first % 4);
}

// Gather codes 2t and 2t + 1 from each of the four units at `row` into one unit.
template <int BITS> DEVICE u64 read_across_units(const u32* row, u32 t) {
  if constexpr (BITS == 4) {
    const Words4 w = *reinterpret_cast<const Words4*>(row);
    const u32 select = 0x40 + 0x11 * t;
    return __byte_perm(__byte_perm(w.at[0], w.at[1], select), __byte_perm(w.at[2], w.at[3], select), 0x5410);
  }
  u64 unit = 0;
  UNROLL for (int i = 0; i < 4; ++i) {
    const u32 bit = (8 * i + 2 * t) * BITS, low = row[bit / 32], high = 16 % BITS ? row[(bit + 2 * BITS - 1) / 32] : 0;
    unit |= u64(u32((low | u64(high) << 32) >> bit % 32) & ((1 << 2 * BITS) - 1)) << 2 * BITS * i;
  }
  return unit;
}

// How `codes` pairs a unit's codes. APART pairs 4-bit codes i and i + 4, which takes half the instructions, so the
// activations must be paired likewise. LIFTED also leaves LIFT added to each affine code, for the bias to take off.
enum Pairing { NEIGHBOURS, APART, LIFTED };
template <class H> constexpr float LIFT = 1 << H::MANTISSA;

// Pair i of a unit, at the bottom of each half of a word. The bits above the codes are arbitrary.
template <int BITS, Pairing PAIRING> DEVICE u32 spread(u64 unit, int i) {
  if constexpr (PAIRING != NEIGHBOURS) return u32(unit) >> 4 * i;
  if constexpr (BITS == 4) return __byte_perm(u32(unit), u32(unit) >> 4, 0x0400 + 0x0101 * i);
  if constexpr (BITS == 8) return __byte_perm(u32(unit >> 32 * (i / 2)), 0, i % 2 ? 0x0302 : 0x0100);
  const u32 field = u32(unit >> 2 * BITS * i);
  return __byte_perm(field, field >> BITS, 0x5410);
}

// Pair t of a unit of NEIGHBOURS, where t differs from lane to lane.
template <int BITS> DEVICE u32 spread_for_lane(u64 unit, u32 t) {
  if constexpr (BITS == 8) return __byte_perm(u32(unit), u32(unit >> 32), 0x0100 + 0x0202 * t);
  const u32 field = u32(unit >> 2 * BITS * t);
  return __byte_perm(field, field >> BITS, 0x5410);
}

// A format's `Rounded<H>` decodes one group into weights of type H, each rounded once. Sums of its weights must be
// multiplied by its GAIN. In bf16 that saves an instruction for each pair: a code's bits, left where they are, read as
// a tiny multiple of its value, and the scale makes up for it. Making up all of it would overflow the scale, so
// 2^HEADROOM is left for the sum. Scales must then be under 2^27, and sums under 2^-110 lose precision.
constexpr int HEADROOM = 32;
template <class H> constexpr float ROUNDED_GAIN = same<H, bf16> ? float(1ull << HEADROOM) : 1.0f;

template <int BITS_, int GROUP_, class Scale_> struct Affine {
  static constexpr int BITS = BITS_, GROUP = GROUP_;
  static constexpr bool BIASED = true;
  using Scale = Scale_;

  static DEVICE float scale(Scale stored) { return stored; }

  // A code placed in the mantissa of 2^MANTISSA reads as that power plus the code.
  template <class H, Pairing PAIRING = NEIGHBOURS> static DEVICE void codes(u64 unit, u32 (&pairs)[4]) {
    constexpr u32 POWER = pair_of_power<H>(H::MANTISSA), MASK = twice((1 << math::min(BITS, H::MANTISSA)) - 1);
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 both = spread<BITS, PAIRING>(unit, i);
      u32 offset = POWER | PAIR_SIGNS;
      if constexpr (BITS > H::MANTISSA) {  // The eighth bit does not fit in bf16: it picks the offset, -128 or 0.
        offset = pair_add<H>(and_or(both, twice(0x80), POWER), pair_of_power<H>(8) | PAIR_SIGNS);
      }
      pairs[i] = and_or(both, MASK, POWER);
      if constexpr (PAIRING != LIFTED) pairs[i] = pair_add<H>(pairs[i], offset);
    }
  }

  template <class H> struct Rounded {
    static constexpr float GAIN = ROUNDED_GAIN<H>;
    // Two 4-bit codes share a byte. It goes to both halves of the pair, and the second code stays four bits up.
    static constexpr int RAISED = BITS == 4 ? 4 : 0;
    static constexpr u32 MASK = ((1u << BITS) - 1) * (1 + (1 << (16 + RAISED)));
    static __device__ constexpr u32 powers(int exponent) { return pair_of_power<H>(exponent) - (RAISED << H::MANTISSA << 16); }
    u32 scales, biases;

    Rounded() = default;
    DEVICE Rounded(H scale, H bias) : scales(duplicate(scale.bits)), biases(duplicate(bias.bits)) {
      if constexpr (same<H, bf16>) {
        constexpr int SUBNORMAL = H::BIAS - 1 + H::MANTISSA;  // A bf16 whose bits are n < 256 is n / 2^SUBNORMAL.
        scales = pair_multiply<H>(scales, powers(SUBNORMAL - HEADROOM));
        biases = pair_multiply<H>(biases, pair_of_power<H>(-HEADROOM));
      }
    }

    // Weights 2t and 2t + 1 of a unit.
    DEVICE u32 pair(u64 unit, u32 t) const {
      const u32 both = BITS == 4 ? __byte_perm(u32(unit), 0, 0x0101 * t) : spread_for_lane<BITS>(unit, t);
      if constexpr (same<H, bf16>) return pair_fma<H>(both & MASK, scales, biases);
      constexpr u32 POWERS = powers(H::MANTISSA);
      return pair_fma<H>(pair_add<H>(and_or(both, MASK, POWERS), POWERS | PAIR_SIGNS), scales, biases);
    }

    // Weights i and i + 4 of a word of 4-bit codes. For an odd i, both stay four bits up.
    DEVICE u32 apart(u32 word, u32 i) const {
      const u32 both = word >> i / 2 * 8, half = i % 2 * 16, mask = twice(u16(MASK >> half));
      if constexpr (same<H, bf16>) return pair_fma<H>(both & mask, duplicate(scales >> half), biases);
      const u32 power = twice(u16(powers(H::MANTISSA) >> half));
      return pair_fma<H>(pair_add<H>(and_or(both, mask, power), power | PAIR_SIGNS), scales, biases);
    }
  };
};

// E2M1 (4 bits) or E4M3 (8 bits) codes. Groups of 32 have an E8M0 scale, groups of 16 an E4M3 one.
template <int BITS_, int GROUP_> struct Minifloat {
  static constexpr int BITS = BITS_, GROUP = GROUP_;
  static constexpr bool BIASED = false;
  using Scale = u8;

  static DEVICE float scale(Scale stored) {
    if constexpr (GROUP == 16) return f16_to_float(Minifloat<8, 32>::widen<f16>(stored));
    return __uint_as_float(math::max(u32(stored) << 23, 1u << 22));
  }

  template <class H, Pairing PAIRING = NEIGHBOURS> static DEVICE void codes(u64 unit, u32 (&pairs)[4]) {
    UNROLL for (int i = 0; i < 4; ++i) {
      if (BITS == 4 && same<H, bf16> && PAIRING == APART && i % 2) {  // This pair needs no shift of its own.
        pairs[i] = widen<H, BITS == 4 ? 4 : 0>(spread<BITS, PAIRING>(unit, i - 1));
      } else {
        pairs[i] = widen<H>(spread<BITS, PAIRING>(unit, i));
      }
    }
  }

  static constexpr int MANTISSA = BITS == 4 ? 1 : 3, BIAS = BITS == 4 ? 1 : 7;
  static constexpr u32 MAGNITUDE = twice((1 << (BITS - 1)) - 1);

  // Line the fields up with H's. That leaves each value 2^(H::BIAS - BIAS) times too small, subnormals included.
  template <class H, int FROM = 0> static DEVICE u32 line_up(u32 both) {
    constexpr int SHIFT = H::MANTISSA - MANTISSA;
    u32 wide = and_or(both << SHIFT, MAGNITUDE << SHIFT, (both << (16 - BITS)) & PAIR_SIGNS);
    if constexpr (BITS == 4 && same<H, bf16>) {  // One product makes both shifts, as their results do not overlap.
      wide = (both & twice(15 << FROM)) * ((1 << SHIFT | 1 << 12) >> FROM) & (MAGNITUDE << SHIFT | PAIR_SIGNS);
    }
    if constexpr (BITS == 8) wide |= (((both & MAGNITUDE) + twice(1)) & twice(0x80)) * 0xff;  // 0x7f is NaN.
    return wide;
  }

  // The same for two 4-bit codes in one byte. Each product moves both, one to each half.
  template <class H> static DEVICE u32 line_up_byte(u32 byte) {
    constexpr u32 SHIFT = H::MANTISSA - MANTISSA, TO_BOTH_HALVES = 1 + (1 << 12);
    const u32 signs = byte * (TO_BOTH_HALVES << 12) & PAIR_SIGNS;
    return and_or(byte * (TO_BOTH_HALVES << SHIFT), MAGNITUDE << SHIFT, signs);
  }

  template <class H, int FROM = 0> static DEVICE u32 widen(u32 both) {
    return pair_multiply<H>(line_up<H, FROM>(both), pair_of_power<H>(H::BIAS - BIAS));
  }

  template <class H> struct Rounded {
    static_assert(same<H, bf16> || GROUP == 16, "an E8M0 scale does not fit in f16");
    static constexpr float GAIN = ROUNDED_GAIN<H>;
    u32 scales;

    Rounded() = default;
    DEVICE Rounded(Scale scale, Scale) {
      scales = GROUP == 16 ? Minifloat<8, 32>::widen<H>(twice(scale)) : twice(scale << H::MANTISSA);
      if constexpr (same<H, bf16>) scales = pair_multiply<H>(scales, pair_of_power<H>(H::BIAS - BIAS - HEADROOM));
    }

    // Weights 2t and 2t + 1 of a unit.
    DEVICE u32 pair(u64 unit, u32 t) const {
      if (BITS == 4) return scaled(line_up_byte<H>(__byte_perm(u32(unit), 0, 0x4440 + t)));
      return scaled(line_up<H>(spread_for_lane<BITS>(unit, t)));
    }

    // Weights i and i + 4 of a word of 4-bit codes.
    DEVICE u32 apart(u32 word, u32 i) const {
      if (same<H, bf16> && i % 2) return scaled(line_up<H, 4>(word >> 4 * (i - 1)));
      return scaled(line_up<H>(word >> 4 * i));
    }

    DEVICE u32 scaled(u32 codes) const {
      if constexpr (same<H, f16>) codes = pair_multiply<H>(codes, pair_of_power<H>(H::BIAS - BIAS));
      return pair_multiply<H>(codes, scales);
    }
  };
};

// Unquantized weights, for compiled products. In half precision they go to the tensor cores as they are.
struct Dense {
  static constexpr int BITS = 16, GROUP = 64;
  static constexpr bool BIASED = false;
  using Scale = u8;  // Never read.
  static DEVICE float scale(Scale) { return 1.0f; }
};

// nvfp4's global scale is the tensor's largest magnitude, which the largest scale times the largest code stands for.
DEVICE float tensor_scale(float global_scale) { return global_scale / (448.0f * 6.0f); }

// Each weight takes one fused multiply-add, as on Metal.
template <class F> DEVICE Vector<float, 8> dequantize_unit(u64 unit, typename F::Scale scale, float bias) {
  u32 pairs[4];
  F::template codes<f16>(unit, pairs);
  Vector<float, 8> values;
  UNROLL for (int i = 0; i < 8; ++i) values.at[i] = fmaf(f16_to_float(pairs[i / 2] >> 16 * (i % 2)), F::scale(scale), bias);
  return values;
}

// One quantized matrix, or a stack of them, in MLX's own layout.
template <class F> struct Weights {
  const u32* codes;
  const typename F::Scale *scales, *biases;
  int width;  // Codes in a row.

  DEVICE int row_words() const { return width / 16 * F::BITS / 2; }
  DEVICE int row_groups() const { return width / F::GROUP; }

  DEVICE Weights from_row(u64 row) const {
    return {codes + row * row_words(), scales + row * row_groups(), biases + row * row_groups(), width};
  }

  // Eight weights of the first row.
  DEVICE Vector<float, 8> dequantize(int unit) const {
    const int group = unit / (F::GROUP / 8);
    const float bias = F::BIASED ? float(biases[group]) : -0.0f;
    return dequantize_unit<F>(read_unit<F::BITS>(codes, unit), scales[group], bias);
  }
};
