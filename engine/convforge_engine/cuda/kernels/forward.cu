// A layer's convolution, bias, max pool, ReLU and dropout. The unpooled map exists only in
// registers; each maximum's place is saved for the backward pass.
#include <convolution.cuh>
#include <randomness.cuh>

struct Pooled {
  float value;
  unsigned place;
};

__device__ inline Pooled pool_and_activate(const Window& window, int index) {
  // Starting from zero is the ReLU. Of equal values the first wins.
  Pooled best{0.f, NO_PLACE};
#pragma unroll
  for (unsigned place = 0; place < WINDOW; ++place) {
    const float value = window[place].values[index];
    if (!Activation::relu || value > best.value) best = {value, place};
  }
  return best;
}

// Dropout follows dense layers only, where each cell is an image.
__device__ inline float drop_out(float value, unsigned key, const Destination& to, int index) {
  const int lane = thread_index() % 32;
  const int image = to.pixel.image - lane / 4 + lane % 4 * 2 + index % 2;
  const int unit = 8 * (to.first_group + index / 2) + lane / 4;
  const bool kept = uniform(key, image * Activation::units + unit) >= Activation::dropout;
  return kept ? value * (1.f / (1.f - Activation::dropout)) : 0.f;
}

extern "C" __global__ void __launch_bounds__(Block::threads)
    forward(const Step* step, const Vector* input, const Vector* weights, const float* biases,
            HalfPair* output, unsigned short* places) {
  constexpr bool DROPOUT = Activation::dropout > 0;
  const unsigned key = DROPOUT ? dropout_key(load_fresh(&step->noise_key), Activation::layer) : 0;
  convolve(input, nullptr, weights, biases, [&](const Window& window, const Destination& to) {
    Pooled pooled[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pooled[i] = pool_and_activate(window, i);
      if constexpr (DROPOUT) pooled[i].value = drop_out(pooled[i].value, key, to, i);
    }
    // One transposition moves the places of both halves, as the low and the high bytes.
    unsigned winners = 0;
    if constexpr (Activation::saves_places) {
      winners = transposed(pooled[0].place | pooled[2].place << 8 | pooled[1].place << 16 |
                           pooled[3].place << 24);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const HalfPair values =
          transposed(to_half_pair(pooled[2 * half].value, pooled[2 * half + 1].value));
      if (!to.holds(half)) continue;
      output[to.pair_index(half)] = values;
      if constexpr (Activation::saves_places) {
        places[to.pair_index(half)] = pick_bytes(winners, half == 0 ? 0x20 : 0x31);
      }
    }
  });
}
