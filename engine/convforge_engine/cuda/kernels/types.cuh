// Data as the kernels see it.
//
// A map of activations or gradients is fp16, laid out [image][group][row][column][8], where a
// group is 8 channels. A dense layer's map has one row and one column. Unused channels are zero.
//
// A batch of colour images, which has a Map::fold, is smaller: [image][row][column][4], with
// fold - 1 more columns. It is read as a map whose pixel x has the channels of stored pixels x to
// x + fold - 1, two to a group.
#pragma once

using HalfPair = unsigned;  // two fp16 values, the first in the low bits

// One group of one pixel: the unit of every copy, and one row of a tensor-core matrix.
struct alignas(16) Vector {
  HalfPair pairs[4];
};

// For each channel of a pooled Vector, a byte that says which place of the window won.
struct alignas(8) Places {
  unsigned quads[2];
};
constexpr unsigned NO_PLACE = 15;  // the activation was zero, so no gradient flows back

// Places are in row-major order. Their codes count down, so that the first wins a tie.
__device__ constexpr unsigned place_code(int place) {
  return 8 - place;
}

// A warp's 16x8 tile of sums. Lane l has columns 2 (l % 4) and the next, of rows l / 4 and
// l / 4 + 8, in row-major order.
struct alignas(16) Sums {
  float values[4];

  __device__ Sums operator+(const Sums& other) const {
    return {values[0] + other.values[0], values[1] + other.values[1], values[2] + other.values[2],
            values[3] + other.values[3]};
  }
};

// Four parameters, and their fp16 copy or a colour pixel.
using Quad = Sums;
struct alignas(8) HalfQuad {
  HalfPair pairs[2];
};

struct alignas(8) Label {
  int index;
  float weight;  // of its class, in the loss
};

// A row of the table in schedule.py.
struct Step {
  unsigned position;
  unsigned order_key;
  unsigned noise_key;
  float learning_rate;
  float first_correction;
  float second_correction;
  unsigned flip_turn;
  float norm_rate;
};

// What differs between jobs that run the same kernels; packed by trainer.py.
struct Recipe {
  float momentum;
  float beta2;
  float weight_decay;
  float epsilon;
  float label_smoothing;
  float inverse_batch_size;
  float brightness;
  float contrast;
  float weight_share;  // of the learning rate
  float bias_share;
  int nesterov;
  int shift;
  int flip;
  int cutout;
};

__device__ constexpr int divide_up(int total, int part) {
  return (total + part - 1) / part;
}
