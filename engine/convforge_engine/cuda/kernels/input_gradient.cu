// The gradient at a layer's input, from the pooled gradient at its output and the saved places.
// To convolution.cuh, the first of these is the Output and the second the Input.
//
// If a later layer adds this input as its residual, `bypass` is the gradient that comes that way.
// `source` is the input itself, for gate.cuh. But with Output::measured, it is the raw map that a
// batch norm made the input from: the gradient then goes on through the activation, and the
// moments that activate_gradient.cu needs are gathered here.
#include <activation.cuh>
#include <convolution.cuh>
#include <gate.cuh>

__device__ inline HalfPair to_norm_output(HalfPair gradient, HalfPair raw, int staged_group) {
  const ChannelNorm* norms =
      reinterpret_cast<ChannelNorm*>(shared_memory + Staged::constants_start);
  float values[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const ChannelNorm& norm = norms[8 * staged_group + thread_index() % 4 * 2 + i];
    const float normed = from_half(raw >> 16 * i) * norm.gain + norm.shift;
    values[i] = through_activation(from_half(gradient >> 16 * i), normed);
  }
  return to_half_pair(values[0], values[1]);
}

extern "C" __global__ void __launch_bounds__(Block::threads, Block::sharing)
    input_gradient(const Vector* output_gradient, const Places* places, const Vector* weights,
                   const HalfPair* source, const HalfPair* bypass, const Vector* norms,
                   HalfPair* gradient, Moments* moments, Sums* parts, unsigned* arrivals) {
  const Operands operands = {output_gradient, places, weights,  norms,
                             moments,         parts,  arrivals, {source, bypass}};
  convolve(operands, gradient,
           [&](const Window& window, const Destination& to, Beside beside, HalfPair* results) {
#pragma unroll
             for (int half = 0; half < 2; ++half) {
               HalfPair pair = by_pixel(scaled_gradient(window[0], half));
               if constexpr (Output::reads_second) pair = add_pairs(pair, beside.second[half]);
               results[half] = Output::measured ? to_norm_output(pair, beside.first[half],
                                                                 to.staged_group + half)
                                                : gated(pair, beside.first[half]);
             }
           });
}
