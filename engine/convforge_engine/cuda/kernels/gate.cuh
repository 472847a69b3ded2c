// Takes a gradient back through the ReLU and dropout of the layer that made the input.
//
// Gate::closes is false if that layer pools, as its saved places then say where nothing flows, or
// if activate_gradient.cu comes next.
#pragma once
#include <hardware.cuh>

// Of one half of a tile of sums.
__device__ inline HalfPair scaled_gradient(const Sums& sums, int half) {
  constexpr float SCALE = 1.f / (1.f - Gate::dropout);
  return to_half_pair(SCALE * sums.values[2 * half], SCALE * sums.values[2 * half + 1]);
}

__device__ inline HalfPair gated(HalfPair gradient, HalfPair activation) {
  // An activation is never negative, so adding 0x7fff sets its top bit unless it is zero.
  return Gate::closes ? gradient & pick_bytes(activation + 0x7fff7fffu, 0, 0xbb99) : gradient;
}
