// One group of one pixel, in fp32.
#pragma once
#include <hardware.cuh>

struct Channels {
  float values[8];

  __device__ static Channels of(Vector vector) {
    Channels channels;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      channels.values[i] = from_half(vector.pairs[i / 2] >> i % 2 * 16);
    }
    return channels;
  }

  __device__ Vector rounded() const {
    return {to_half_pair(values[0], values[1]), to_half_pair(values[2], values[3]),
            to_half_pair(values[4], values[5]), to_half_pair(values[6], values[7])};
  }
};
