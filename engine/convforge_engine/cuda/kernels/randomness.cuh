// The same draws as randomness.py, which explains them.
#pragma once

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

struct Augmentation {
  int row_offset;
  int column_offset;
  bool mirrored;
};

__device__ inline Augmentation augmentation(unsigned noise_key, unsigned slot, int shift) {
  const unsigned bits = draw(draw(noise_key, 0), slot);
  const int rows = (bits & 0x7fff) % (2 * shift + 1);
  const int columns = (bits >> 15 & 0x7fff) % (2 * shift + 1);
  return {rows - shift, columns - shift, bits >> 31 == 1};
}

__device__ inline unsigned dropout_key(unsigned noise_key, int layer_index) {
  return draw(noise_key, 1 + layer_index);
}
