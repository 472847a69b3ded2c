// A layer's convolution, bias, max pool, ReLU and dropout. The unpooled map exists only in
// registers; each maximum's place is saved for the backward pass.
#include <convolution.cuh>
#include <randomness.cuh>

// The largest of a window's values and zero, with the winner's code in its lowest four bits, far
// below what fp16 keeps. Positive floats sort as their bits do, so one maximum finds both.
__device__ inline float pool_and_activate(const Window& window, int index) {
  if constexpr (!Activation::relu) return window[0].values[index];
  int best = NO_PLACE;
#pragma unroll
  for (int place = 0; place < WINDOW; ++place) {
    const int bits = __float_as_int(window[place].values[index]);
    best = max(best, Activation::saves_places ? with_low_four_bits(bits, place_code(place)) : bits);
  }
  return __int_as_float(best);
}

// One transposition moves the codes of both halves, as the low and the high bytes.
__device__ inline unsigned transposed_codes(const float (&pooled)[4]) {
  const unsigned first = pick_bytes(__float_as_int(pooled[0]), __float_as_int(pooled[2]), 0x40);
  const unsigned second = pick_bytes(__float_as_int(pooled[1]), __float_as_int(pooled[3]), 0x40);
  return transposed(pick_bytes(first, second, 0x5410) & 0x0f0f0f0fu);
}

// Dropout follows dense layers only, where each cell is an image.
__device__ inline float drop_out(float value, unsigned key, const Destination& to, int index) {
  const int lane = thread_index() % 32;
  const int image = to.image - lane / 4 + lane % 4 * 2 + index % 2;
  const int unit = 8 * (to.group + index / 2) + lane / 4;
  const bool kept = uniform(key, image * Activation::units + unit) >= Activation::dropout;
  return kept ? value * (1.f / (1.f - Activation::dropout)) : 0.f;
}

extern "C" __global__ void __launch_bounds__(Block::threads)
    forward(const Step* step, const Vector* input, const Vector* weights, const Vector* biases,
            HalfPair* output, unsigned short* places, Sums* parts, unsigned* arrivals) {
  constexpr bool DROPOUT = Activation::dropout > 0;
  const unsigned key = DROPOUT ? dropout_key(step->noise_key, Activation::layer) : 0;
  const Operands operands = {input, nullptr, weights, biases, parts, arrivals};
  convolve(operands, [&](const Window& window, const Destination& to) {
    float pooled[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pooled[i] = pool_and_activate(window, i);
      if constexpr (DROPOUT) pooled[i] = drop_out(pooled[i], key, to, i);
    }
    const unsigned codes = Activation::saves_places ? transposed_codes(pooled) : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const HalfPair values = transposed(to_half_pair(pooled[2 * half], pooled[2 * half + 1]));
      if (!to.holds(half)) continue;
      (output + to.pair)[to.distance(half)] = values;
      if constexpr (Activation::saves_places) {
        (places + to.pair)[to.distance(half)] = pick_bytes(codes, 0, half == 0 ? 0x20 : 0x31);
      }
    }
  });
}
