// Takes a gradient back through activate.cu, to the pooled result of the convolution.
//
// A batch norm first needs moments, which give the gradients of each channel's bias and scale.
// They come from input_gradient.cu, which has then done the activation's part too, or else from a
// launch of this kernel with Norm::measures. The norm takes out of the gradient what it shares
// with those two, and each group's first worker leaves them for update.cu.
#include <activation.cuh>
#include <ordering.cuh>
#include <planes.cuh>

using Reader = PlaneReader<2>;

struct NormGradients {
  float biases[8 * Output::groups];
  float scales[8 * Output::groups];
};

// Leaves in `extras` what each channel's gradient gains: x times the raw value, plus y.
__device__ inline void find_corrections(NormScratch& scratch, const Reader& reader,
                                        ChannelNorm norm, const Moments* moments,
                                        NormGradients& gradients) {
  const auto [bias, products] =
      table_total<Norm::parts>(moments + reader.group * Norm::parts, scratch.totals);
  if (thread_index() >= 8) return;
  const float scale = (products - norm.mean * bias) * norm.inverse_deviation;
  const float share = -norm.gain * (1.f / Reader::PIXELS);
  const float slope = share * scale * norm.inverse_deviation;
  scratch.extras[thread_index()] = {slope, share * bias - slope * norm.mean};
  if (reader.worker > 0) return;
  gradients.biases[8 * reader.group + thread_index()] = bias;
  gradients.scales[8 * reader.group + thread_index()] = scale;
}

extern "C" __global__ void __launch_bounds__(Block::threads, Block::sharing)
    activate_gradient(const Step* step, const Vector* upstream, const Vector* raw,
                      const ChannelNorm* saved, Moments* moments, NormGradients* norm_gradients,
                      Vector* gradient) {
  NormScratch& scratch = *reinterpret_cast<NormScratch*>(shared_memory);
  const Dropout dropout(step);
  follow_earlier_kernels();
  Reader reader(upstream, raw);
  const bool leads = thread_index() < 8;
  const ChannelNorm own =
      Norm::present && leads ? saved[8 * reader.group + thread_index()] : ChannelNorm{1.f};
  constexpr bool CORRECTS = Norm::present && !Norm::measures;
  if constexpr (CORRECTS) find_corrections(scratch, reader, own, moments, *norm_gradients);
  if (leads) scratch.channels[thread_index()] = own;
  __syncthreads();
  ChannelNorm norms[8];
  float2 extras[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    norms[i] = scratch.channels[i];
    extras[i] = CORRECTS ? scratch.extras[i] : float2{};
  }

  float sums[16] = {};
  reader.each([&](int index, int image, Channels channels, const Channels& inputs) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float input = inputs.values[i];
      float& value = channels.values[i];
      value = dropout.keeps(image, 8 * reader.group + i) ? value * KEPT_SCALE : 0.f;
      value = through_activation(value, input * norms[i].gain + norms[i].shift);
      sums[2 * i] += value;
      sums[2 * i + 1] += value * input;
      value = value * norms[i].gain + (input * extras[i].x + extras[i].y);
    }
    if constexpr (!Norm::measures) gradient[index] = channels.rounded();
  });
  if constexpr (Norm::measures) {
    const float2 totals = block_total(sums, scratch.totals);
    Moments* part = moments + reader.group * Planes::workers + reader.worker;
    if (leads) reinterpret_cast<float2*>(part)[thread_index()] = totals;
  }
}
