// A layer's convolution, bias, max pool, activation and dropout. The unpooled map exists only in
// registers; each maximum's place is saved for the backward pass.
//
// A layer that is finished by activate.cu has no Activation here.
#include <activation.cuh>
#include <convolution.cuh>

// A window's result has the winner's code in its lowest four bits, far below what fp16 keeps.
// Positive floats sort as their bits do, so one maximum finds the value, the code and the ReLU.
__device__ inline float pool_with_relu(const Window& window, int index) {
  int best = NO_PLACE;
#pragma unroll
  for (int place = 0; place < WINDOW; ++place) {
    const int bits = __float_as_int(window[place].values[index]);
    best = max(best, Output::saves_places ? with_low_four_bits(bits, place_code(place)) : bits);
  }
  return __int_as_float(best);
}

__device__ inline float pool_and_activate(const Window& window, int index) {
  if constexpr (Activation::relu) return pool_with_relu(window, index);
  float best = window[0].values[index];
  int code = place_code(0);
#pragma unroll
  for (int place = 1; place < WINDOW; ++place) {
    const float value = window[place].values[index];
    code = value > best ? place_code(place) : code;
    best = fmaxf(best, value);
  }
  const int bits = __float_as_int(activated(best));
  return __int_as_float(Output::saves_places ? with_low_four_bits(bits, code) : bits);
}

// The first group's two codes as the low bytes, and the second's as the high ones.
__device__ inline unsigned codes_by_pixel(const float (&pooled)[4]) {
  const unsigned first = pick_bytes(__float_as_int(pooled[0]), __float_as_int(pooled[2]), 0x40);
  const unsigned second = pick_bytes(__float_as_int(pooled[1]), __float_as_int(pooled[3]), 0x40);
  return by_pixel(pick_bytes(first, second, 0x5410) & 0x0f0f0f0fu);
}

extern "C" __global__ void __launch_bounds__(Block::threads, Block::sharing)
    forward(const Step* step, const Vector* input, const Vector* weights, const Vector* biases,
            HalfPair* output, unsigned short* places, Moments* moments, Sums* parts,
            unsigned* arrivals) {
  const Dropout dropout(step);
  const Operands operands = {input, nullptr, weights, biases, moments, parts, arrivals};
  convolve(operands, output,
           [&](const Window& window, const Destination& to, Beside, HalfPair* results) {
             float pooled[4];
#pragma unroll
             for (int i = 0; i < 4; ++i) {
               pooled[i] = pool_and_activate(window, i);
               if constexpr (Activation::dropout > 0) pooled[i] *= KEPT_SCALE;
             }
             const unsigned codes = Output::saves_places ? codes_by_pixel(pooled) : 0;
#pragma unroll
             for (int half = 0; half < 2; ++half) {
               results[half] = by_pixel(to_half_pair(pooled[2 * half], pooled[2 * half + 1]));
               const int unit = 8 * (to.group + half) + thread_index() % 4 * 2;
               if (!dropout.keeps(to.image, unit)) results[half] &= 0xffff0000u;
               if (!dropout.keeps(to.image, unit + 1)) results[half] &= 0x0000ffffu;
               if (Output::saves_places && to.holds(half)) {
                 (places + to.pair)[to.distance(half)] =
                     pick_bytes(codes, 0, half == 0 ? 0x20 : 0x31);
               }
             }
           });
}
