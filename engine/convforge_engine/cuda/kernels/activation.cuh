// A layer's activation function, its slope, and dropout.
#pragma once
#include <hardware.cuh>
#include <randomness.cuh>

constexpr float KEPT_SCALE = 1.f / (1.f - Activation::dropout);

// GELU's tanh form is x (1 + tanh(x (LINEAR + CUBIC x x))) / 2.
constexpr float GELU_LINEAR = 0.7978845608f;
constexpr float GELU_CUBIC = 0.044715f * GELU_LINEAR;

__device__ inline float gelu_tangent(float x) {
  return fast_tanh(x * (GELU_LINEAR + GELU_CUBIC * x * x));
}

// A NaN stays one, so that a diverged job is noticed.
__device__ inline float activated(float x) {
  if constexpr (Activation::gelu) return 0.5f * x * gelu_tangent(x) + 0.5f * x;
  return Activation::relu && x < 0.f ? 0.f : x;
}

// From the gradient at activated(x) to the gradient at x.
__device__ inline float through_activation(float gradient, float x) {
  if constexpr (Activation::gelu) {
    const float tangent = gelu_tangent(x);
    const float steepness = x * (0.5f * GELU_LINEAR + 1.5f * GELU_CUBIC * x * x);
    return gradient * (steepness * (1.f - tangent * tangent) + (0.5f * tangent + 0.5f));
  }
  return !Activation::relu || x > 0.f ? gradient : 0.f;
}

// Dropout follows dense layers only, where a pixel is an image.
class Dropout {
 public:
  __device__ Dropout(const Step* step)
      : key(Activation::dropout > 0 ? dropout_key(step->noise_key, Activation::layer) : 0) {}

  __device__ bool keeps(int image, int unit) const {
    return Activation::dropout == 0 ||
           uniform(key, image * Activation::units + unit) >= Activation::dropout;
  }

 private:
  const unsigned key;
};
