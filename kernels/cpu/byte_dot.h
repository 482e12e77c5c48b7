// Dot products of weight codes with int8 activations: four bytes a lane, summed into 32 bits.
#pragma once

#include "short_dot.h"

namespace portakern {

// Sums the products over one block of 32 rows. A byte is a level plus a bias. If kKeepsBias, the
// instruction multiplies the bare byte, and the caller starts the sum at -bias * sum(activations).
template <int kBits>
class ByteDot {
 public:
#if defined(__AVX512VNNI__)
  static constexpr bool kKeepsBias = true;
  static constexpr int kAccumulators = 12;

  PK_INLINE void Start(I32 sum) { sum_ = sum; }
  PK_INLINE void Add(U32 codes, I32 inputs) {
#if defined(SIMDE_VERSION)
    sum_ = BitCast<I32>(_mm512_dpbusd_epi32(BitCast<__m512i>(sum_), BitCast<__m512i>(codes),
                                            BitCast<__m512i>(inputs)));
#else
    // In assembly, because GCC copies the accumulator around the intrinsic and then spills.
    I32 sum = sum_;  // a member as an operand would keep the object in memory
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
    sum_ = sum;
#endif
  }
  PK_INLINE void EndBlock() {}

#elif defined(__AVX2__)
  static constexpr bool kKeepsBias = kBits < 8;
  static constexpr int kAccumulators = 8;

  PK_INLINE void Start(I32 sum) { sum_ = sum; }

  PK_INLINE void Add(U32 codes, I32 inputs) {
    const __m256i x = BitCast<__m256i>(inputs);
    if constexpr (kBits <= 4) {
      // Sixteen products of a 4-bit and an 8-bit code fit in 16 bits, so widen once a block.
      pairs_ = InOrder(_mm256_add_epi16(pairs_, _mm256_maddubs_epi16(BitCast<__m256i>(codes), x)));
    } else if constexpr (kBits < 8) {
      sum_ = InOrder(sum_ + Widen(_mm256_maddubs_epi16(BitCast<__m256i>(codes), x)));
    } else {
      // Two products of full bytes would saturate, so move the weight's sign to the input.
      const __m256i levels = _mm256_sub_epi8(BitCast<__m256i>(codes), _mm256_set1_epi8(-128));
      const __m256i pairs =
          _mm256_maddubs_epi16(_mm256_abs_epi8(levels), _mm256_sign_epi8(x, levels));
      sum_ = InOrder(sum_ + Widen(pairs));
    }
  }

  PK_INLINE void EndBlock() {
    if constexpr (kBits <= 4) {
      sum_ += Widen(pairs_);
      pairs_ = __m256i{};
    }
  }

 private:
  PK_INLINE static I32 Widen(__m256i pairs) { return PairProducts(BitCast<I16>(pairs), I16{} + 1); }
  __m256i pairs_ = {};

#elif defined(__ARM_FEATURE_DOTPROD)
  static constexpr bool kKeepsBias = kBits < 8;
  static constexpr int kAccumulators = 12;

  PK_INLINE void Start(I32 sum) { sum_ = sum; }

  PK_INLINE void Add(U32 codes, I32 inputs) {
    // The instruction takes signed bytes, which only a full one is not already.
    const auto levels = BitCast<int8x16_t>(kBits < 8 ? codes : codes ^ 0x80808080U);
    sum_ = BitCast<I32>(vdotq_s32(BitCast<int32x4_t>(sum_), levels, BitCast<int8x16_t>(inputs)));
  }

  PK_INLINE void EndBlock() {}

#else
  static constexpr bool kKeepsBias = true;
  static constexpr int kAccumulators = 4;

  PK_INLINE void Start(I32 sum) { sum_ = sum; }

  PK_INLINE void Add(U32 codes, I32 inputs) {
    const I16 even = BitCast<I16>(BitCast<U32>(inputs) << 8 & 0xff00ff00U) >> 8;
    sum_ += PairProducts(BitCast<I16>(codes & 0x00ff00ffU), even);
    sum_ += PairProducts(BitCast<I16>(codes >> 8 & 0x00ff00ffU), BitCast<I16>(inputs) >> 8);
  }

  PK_INLINE void EndBlock() {}
#endif

 public:
  PK_INLINE I32 Sum() const { return sum_; }

 private:
  I32 sum_;
};

// The form of a product of two operands in int8 levels, as in pairs.h. Its sums are integers.
struct Levels {
#if defined(__AVX512VNNI__)
  static constexpr int64_t kDepth = 4;
  static constexpr uint32_t kBias = 128;  // of the left operand, whose bytes must be unsigned
#elif defined(__ARM_FEATURE_DOTPROD)
  static constexpr int64_t kDepth = 4;
  static constexpr uint32_t kBias = 0;
#else
  static constexpr int64_t kDepth = 2;
  static constexpr uint32_t kBias = 0;
#endif
  // Only with VNNI has laying a quantized weight out been seen to beat reading it as it is packed.
  static constexpr bool kTakesCodes = kBias != 0;

  // A word for each lane, of level(0) to level(kDepth - 1).
  template <class Level>
  PK_INLINE static U32 Word(Level level) {
    constexpr int kWidth = 32 / kDepth;
    U32 word = {};
    PK_UNROLL for (int i = 0; i < kDepth; ++i) {
      word |= (BitCast<U32>(level(i)) & ((1U << kWidth) - 1)) << i * kWidth;
    }
    return word;
  }

  PK_INLINE static void AddProduct(I32& sum, const float* word, F32 words) {
    const I32 left = Splat(Read<int32_t>(word));
    if constexpr (kDepth == 4) {
      ByteDot<7> dot;  // It hands both operands to the instruction as they are.
      dot.Start(sum);
      dot.Add(BitCast<U32>(left), BitCast<I32>(words));
      sum = dot.Sum();
    } else {
      const I32 products = PairProducts(BitCast<I16>(left), BitCast<I16>(words));
      sum = InOrder(sum + products);
    }
  }
};

}  // namespace portakern
