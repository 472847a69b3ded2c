// The gradient at a layer's input, from the pooled gradient at its output and the saved places.
// To convolution.cuh, the first of these is the Output and the second the Input.
//
// If a later layer adds this input as its residual, `bypass` is the gradient that comes that way.
#include <convolution.cuh>
#include <gate.cuh>

extern "C" __global__ void __launch_bounds__(Block::threads, Block::sharing)
    input_gradient(const Vector* output_gradient, const Places* places, const Vector* weights,
                   const HalfPair* input, const HalfPair* bypass, HalfPair* gradient, Sums* parts,
                   unsigned* arrivals) {
  const Operands operands = {output_gradient, places, weights, nullptr, nullptr, parts, arrivals};
  convolve(operands, gradient, [&](const Window& window, const Destination& to, HalfPair* results) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto read = [&](const HalfPair* map) {
        return to.holds(half) ? __ldg(map + to.pair + to.distance(half)) : 0;
      };
      const HalfPair activation = Gate::closes ? read(input) : 0;
      HalfPair pair = by_pixel(scaled_gradient(window[0], half));
      if constexpr (Output::bypassed) pair = add_pairs(pair, read(bypass));
      results[half] = gated(pair, activation);
    }
  });
}
