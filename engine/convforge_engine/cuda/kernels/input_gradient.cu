// The gradient at a layer's input, from the pooled gradient at its output and the saved places.
// To convolution.cuh, the first of these is the Output and the second the Input.
#include <convolution.cuh>
#include <gate.cuh>

extern "C" __global__ void __launch_bounds__(Block::threads)
    input_gradient(const Vector* output_gradient, const Places* places, const Vector* weights,
                   const HalfPair* input, HalfPair* gradient) {
  convolve(output_gradient, places, weights, nullptr,
           [&](const Window& window, const Destination& to) {
#pragma unroll
             for (int half = 0; half < 2; ++half) {
               const HalfPair pair = scaled_gradient(window[0], half);
               if (!to.holds(half)) continue;
               const int index = to.pair_index(half);
               gradient[index] = gated(pair, Gate::closes ? __ldg(input + index) : 0);
             }
           });
}
