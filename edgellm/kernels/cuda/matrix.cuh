// What gemv.cu and gemm.cu share: a float or low-bit matrix, read into operands for the tensor cores, and the activation.
//
// A low-bit matrix is laid out as ir/packing.py says. A run is 16 bytes of one row.
#pragma once
#include "low_bit.cuh"

using T = Element<DTYPE>;
using Scale = Element<SCALE_DTYPE>;
enum Format { FLOAT, INT4, FP8, NVFP4, INT8, MXFP4 };
constexpr bool INTEGER = FORMAT == INT4 || FORMAT == INT8, FP4 = FORMAT == NVFP4 || FORMAT == MXFP4;
enum Activation { IDENTITY, SILU, GELU, GELU_TANH, RELU, SIGMOID, SOFTCAP, SQUARED_RELU };
constexpr int VEC = Vector<T>::SIZE, WARPS = THREADS / 32;
constexpr int BITS = FORMAT == FLOAT ? 8 * sizeof(T) : FORMAT == FP8 || FORMAT == INT8 ? 8 : 4, RUN = 128 / BITS, ROW_BYTES = K / RUN * 16;
constexpr int GROUPS = GROUP ? ceil_div(K, GROUP) : 0, GROUP_BYTES = round_up(GROUPS, 4);

__device__ inline float activate(float x) {
  switch (ACTIVATION) {
    case SILU: return silu(x);
    case GELU: return 0.5f * x * (1.f + erff(x * 0.70710678f));
    case GELU_TANH: return 0.5f * x * (1.f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    case RELU: return x < 0.f ? 0.f : x;
    case SIGMOID: return sigmoid(x);
    case SOFTCAP: return CAP * tanhf(x / CAP);
    case SQUARED_RELU: return x < 0.f ? 0.f : x * x;
    default: return x;
  }
}

// A run's, as loaded, so that nothing waits for memory until they are used.
struct Scales {
  unsigned bits;  // of a `Scale`, or of the FP8 scales of FP4's two halves
  unsigned zero;
  __device__ unsigned halves() const { return FORMAT == MXFP4 ? bits * 0x101u : bits; }
  __device__ unsigned centre() const { return ZEROS ? zero : FORMAT == INT8 ? 128 : 8; }
  __device__ float scale() const { return SCALE_DTYPE == 2 ? half_to_float(bits) : __uint_as_float(sizeof(Scale) == 2 ? bits << 16 : bits); }
};

struct Matrix {
  const unsigned char* codes;
  const Scale* scales;
  const unsigned char* zeros;

  // `Row` must hold the offset in bytes.
  template <typename Row> __device__ Matrix from(Row row, unsigned k) const {
    const unsigned group = k / max(GROUP, 1);
    const Row byte = row * GROUP_BYTES + group;
    return {codes + (row * ROW_BYTES + k / RUN * 16),
            FP4 ? (const Scale*)((const char*)scales + byte) : scales + (row * GROUPS + group), zeros + byte};
  }

  __device__ Scales load_scales() const {
    Scales loaded = {};
    if (FORMAT == MXFP4) loaded.bits = load_byte((const unsigned char*)scales);
    else if (GROUP) loaded.bits = FORMAT == NVFP4 || sizeof(Scale) == 2 ? load_short(scales) : __ldg((const unsigned*)scales);
    if (ZEROS) loaded.zero = load_byte(zeros);
    return loaded;
  }
};

// Eight 16-bit numbers in the order 0 4 1 5 2 6 3 7, in which FP4 codes take the fewest instructions to unpack.
__device__ inline uint4 crossed(uint4 v) {
  return four_words([&](int i) { return pick_bytes(word_of(v, i / 2), word_of(v, 2 + i / 2), i % 2 ? 0x7632 : 0x5410); });
}

// `vector(codes, prepare(scales), j)` is the j-th 16 bytes of E in a run, short by the row's factor and by GAIN. Unless
// SCALED, it is short by the group's scale too, which the caller applies to its sums: that is cheaper, and exact. If
// CROSSED, FP4 is in the order of `crossed`. `of_half` is for a caller that takes 8 bytes of a run at a time.
template <typename E, bool SCALED, bool CROSSED = false> struct Unpacker {
  static constexpr int EXCESS = Pair<E>::EXCESS, WHOLE = Pair<E>::MANTISSA - 1;  // an integer reads as 2^-(EXCESS + WHOLE) of itself
  static constexpr int BLOCK_SHIFT = EXCESS == 15 ? 7 : 118;  // the most that a block's scale can take
  static constexpr bool BARE = !SCALED || (FORMAT == INT8 && !GROUP);  // integers are only centred
  static constexpr float GAIN = power_of_two(FP4 ? SHORTFALL<E, 4> - BLOCK_SHIFT : INTEGER && BARE ? WHOLE : 0);
  using Prepared = unsigned;  // two numbers of E: FP4's scales, or else the scale and what centres the codes

  __device__ static Prepared prepare(const Scales& given) {
    if (FP4) return times<E>(times<E>(fp8_pair<E>(given.halves(), 0), POWERS<E, SHORTFALL<E, 8>>), POWERS<E, BLOCK_SHIFT>);
    constexpr float SHORT = power_of_two(INTEGER ? WHOLE : SHORTFALL<E, 8>);
    // A zero is made as the codes are, but with a sign.
    const unsigned offset = times<E>(given.centre() << 16 | 0x80000000u, POWERS<E, EXCESS>);
    return SCALED || FORMAT == FP8 ? offset | E::pair((SCALED && GROUP ? given.scale() : 1.f) * SHORT, 0.f) : offset;
  }

  __device__ static Prepared of_half(const Prepared* run, int half) { return FP4 ? ((const unsigned short*)run)[half] : *run; }

  __device__ static uint4 vector(uint4 codes, Prepared both, int j) {
    const unsigned first = low_twice(both), second = high_twice(both);
    return four_words([&](int i) {
      if constexpr (FORMAT == FLOAT) return word_of(codes, i);
      if constexpr (FORMAT == FP8) return times<E>(fp8_pair<E>(word_of(codes, 2 * j + i / 2), i % 2), first);
      if constexpr (FORMAT == INT8) {  // a byte reads as a subnormal or in the first binade, which has the same spacing
        const unsigned pair = pick_bytes(word_of(codes, 2 * j + i / 2), 0, 0x4140 + 0x0202 * (i % 2));
        const unsigned centred = Pair<E>::fma(pair, POWERS<E, EXCESS>, second);
        return BARE ? centred : times<E>(centred, first);
      }
      // Byte i of each argument, with zeros between: a selector's top bit repeats the sign of an even code's byte.
      const unsigned word = word_of(codes, j), even = word & 0x0f0f0f0fu, selector = 0x8480 + 0x0101 * i;
      if constexpr (FP4) {
        const unsigned pair = CROSSED ? fp4_pair<E>(word, i) : spread<E, 4>(pick_bytes(even, word >> 4 & 0x0f0f0f0fu, selector));
        return times<E>(pair, j < 2 ? first : second);
      } else {
        // The odd codes stay 16 times too large, as subnormals or in the first binade, which has the same spacing.
        constexpr unsigned UP = POWERS<E, EXCESS> - (4u << Pair<E>::MANTISSA << 16);
        const unsigned centred = Pair<E>::fma(pick_bytes(even, word & 0xf0f0f0f0u, selector), UP, second);
        return SCALED ? times<E>(centred, first) : centred;
      }
    });
  }
};

template <bool SCALED> struct Unpacker<float, SCALED, false> {
  static constexpr float GAIN = 1;
  using Prepared = float2;

  __device__ static Prepared prepare(const Scales& given) {
    if (FP4) return {from_fp8(given.halves()), from_fp8(given.halves() >> 8)};
    return {SCALED && GROUP ? given.scale() : 1.f, (float)given.centre()};
  }

  __device__ static Prepared of_half(const Prepared* run, int half) { return {FP4 && half ? run->y : run->x, run->y}; }

  __device__ static uint4 vector(uint4 codes, Prepared both, int j) {
    return four_words([&](int i) {
      const int bit = (4 * j + i) * BITS;
      const unsigned code = word_of(codes, bit / 32) >> bit % 32;
      if (FORMAT == FLOAT) return code;
      if (FP4) return __float_as_uint(from_fp4(code) * (j < 4 ? both.x : both.y));
      return __float_as_uint((FORMAT == FP8 ? from_fp8(code) : (code & (FORMAT == INT8 ? 255 : 15)) - both.y) * both.x);
    });
  }
};
