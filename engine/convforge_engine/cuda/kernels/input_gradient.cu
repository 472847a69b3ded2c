// The gradient at a layer's input, from the pooled gradient at its output and the saved places.
// To convolution.cuh, the first of these is the Output and the second the Input.
#include <convolution.cuh>
#include <gate.cuh>

extern "C" __global__ void __launch_bounds__(Block::threads)
    input_gradient(const Vector* output_gradient, const Places* places, const Vector* weights,
                   const HalfPair* input, HalfPair* gradient, Sums* parts, unsigned* arrivals) {
  const Operands operands = {output_gradient, places, weights, nullptr, parts, arrivals};
  convolve(operands, [&](const Window& window, const Destination& to) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool read = Gate::closes && to.holds(half);
      const HalfPair activation = read ? __ldg(input + to.pair + to.distance(half)) : 0;
      const HalfPair pair = gated(scaled_gradient(window[0], half), activation);
      if (to.holds(half)) (gradient + to.pair)[to.distance(half)] = pair;
    }
  });
}
