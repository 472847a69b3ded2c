// The same draws as randomness.py, which explains them.
#pragma once
#include <types.cuh>

__device__ inline unsigned mix(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

__device__ inline unsigned draw(unsigned key, unsigned counter) {
  return mix(key ^ mix(counter + 0x9e3779b9u));
}

__device__ inline float uniform(unsigned key, unsigned counter) {
  return (draw(key, counter) >> 8) * 0x1p-24f;
}

__device__ inline unsigned shuffled(unsigned key, unsigned position, unsigned count) {
  constexpr int ROUNDS = 6;
  const int half = max(1, (33 - __clz(count - 1)) / 2);
  const unsigned mask = (1u << half) - 1;
  unsigned item = position;
  do {
    unsigned left = item >> half;
    unsigned right = item & mask;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const unsigned next = (left + draw(draw(key, round), right)) & mask;
      left = right;
      right = next;
    }
    item = left << half | right;
  } while (item >= count);
  return item;
}

struct Changes {
  int row_offset;
  int column_offset;
  bool mirrored;
  float gain;
  float lift;
  float hole_row;
  float hole_column;
  int hole_side;
};

__device__ inline Changes augmentation(const Recipe& recipe, const Step& step, unsigned slot,
                                       unsigned index) {
  const unsigned bits = draw(draw(step.noise_key, 0), slot);
  const int rows = (bits & 0xffff) % (2 * recipe.shift + 1);
  const int columns = (bits >> 16) % (2 * recipe.shift + 1);
  return {rows - recipe.shift,
          columns - recipe.shift,
          recipe.flip && (draw(0, index) ^ step.flip_turn) % 2 == 1,
          1.f + recipe.contrast * (2.f * uniform(bits, 0) - 1.f),
          recipe.brightness * (2.f * uniform(bits, 1) - 1.f),
          uniform(bits, 2),
          uniform(bits, 3),
          recipe.cutout};
}

__device__ inline unsigned dropout_key(unsigned noise_key, int layer_index) {
  return draw(noise_key, 1 + layer_index);
}
