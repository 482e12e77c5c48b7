// The activations of MLPs, and their derivatives.
#pragma once

#include <stdexcept>
#include <string_view>

#include "simd_math.h"

namespace portakern {

enum class Activation { kSilu, kGelu, kGeluExact, kRelu, kIdentity };

inline Activation ActivationOf(std::string_view name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_exact") return Activation::kGeluExact;
  if (name == "relu") return Activation::kRelu;
  if (name == "identity") return Activation::kIdentity;
  throw std::invalid_argument("unknown activation");
}

// The normal distribution function, from a Chebyshev fit of erfc whose relative error is 1.2e-7.
PK_INLINE F32 NormalBelow(F32 x) {
  const F32 t = 1.0F / (1.0F + 0.35355339F * Abs(x));
  F32 series = t * 0.17087277F - 0.82215223F;
  PK_UNROLL for (const float term : {1.48851587F, -1.13520398F, 0.27886807F, -0.18628806F,
                                     0.09678418F, 0.37409196F, 1.00002368F, -1.26551223F}) {
    series = series * t + term;
  }
  const F32 tail = 0.5F * t * Exp(series - 0.5F * x * x);
  return x < 0.0F ? tail : 1.0F - tail;
}

// The usual GELU's (1 + tanh(y)) / 2 is sigmoid(2 y), and 2 y is a cubic in x.
constexpr float kGeluLinear = 1.59576912F, kGeluCubic = kGeluLinear * 0.044715F;

PK_INLINE F32 Activate(Activation activation, F32 x) {
  switch (activation) {
    case Activation::kSilu:
      return x * Sigmoid(x);
    case Activation::kGelu:
      return x * Sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
    case Activation::kGeluExact:
      return x * NormalBelow(x);
    case Activation::kRelu:
      return x < 0.0F ? F32{} : x;
    case Activation::kIdentity:
      break;
  }
  return x;
}

// The gradient in x, given that in Activate(x).
PK_INLINE F32 PullBack(Activation activation, F32 x, F32 cotangent) {
  // The derivative of x sigmoid(y).
  const auto gated = [x](F32 y, F32 d_y) {
    const F32 small = Exp(-Abs(y)), large = 1.0F / (1.0F + small);
    return (y < 0.0F ? small * large : large) + small * large * large * x * d_y;
  };
  switch (activation) {
    case Activation::kSilu:
      return cotangent * gated(x, Splat(1.0F));
    case Activation::kGelu:
      return cotangent *
             gated(x * (kGeluLinear + kGeluCubic * x * x), kGeluLinear + 3 * kGeluCubic * x * x);
    case Activation::kGeluExact:
      return cotangent * (NormalBelow(x) + 0.39894228F * x * Exp(-0.5F * x * x));
    case Activation::kRelu:
      return x > 0.0F ? cotangent : F32{};
    case Activation::kIdentity:
      break;
  }
  return cotangent;
}

}  // namespace portakern
