// Finishes a layer that forward.cu cannot: batch norm, activation, dropout and residual.
//
// In training, the norm's statistics come from the moments that forward.cu has gathered, and each
// group's first worker keeps them for the backward pass and moves the running ones. In evaluation,
// the running ones make it a plain scale and shift.
#include <activation.cuh>
#include <ordering.cuh>
#include <planes.cuh>

using Reader = PlaneReader<Norm::residual ? 2 : 1>;

// The layer's parameters after its weights, as in layout.py.
struct NormParameters {
  float biases[8 * Output::groups];
  float scales[8 * Output::groups];
  float means[8 * Output::groups];
  float variances[8 * Output::groups];
};

__device__ inline void find_norms(NormScratch& scratch, const Reader& reader, const Step* step,
                                  const Moments* moments, NormParameters& parameters,
                                  ChannelNorm* saved) {
  const bool leads = thread_index() < 8;
  const bool keeps = leads && Norm::training && reader.worker == 0;
  const int channel = 8 * reader.group + thread_index();
  const float bias = leads ? parameters.biases[channel] : 0.f;
  const float scale = leads ? parameters.scales[channel] : 0.f;
  const bool reads_running = Norm::training ? keeps : leads;
  const float running_mean = reads_running ? parameters.means[channel] : 0.f;
  const float running_variance = reads_running ? parameters.variances[channel] : 0.f;
  float mean = running_mean;
  float variance = running_variance;
  if constexpr (Norm::training) {
    const float2 totals =
        table_total<Norm::parts>(moments + reader.group * Norm::parts, scratch.totals);
    mean = totals.x * (1.f / Reader::PIXELS);
    variance = fmaxf(totals.y * (1.f / Reader::PIXELS) - mean * mean, 0.f);
  }
  const float inverse_deviation = rsqrtf(variance + Norm::epsilon);
  const float gain = scale * inverse_deviation;
  const ChannelNorm norm = {gain, bias - mean * gain, mean, inverse_deviation};
  if (leads) scratch.channels[thread_index()] = norm;
  __syncthreads();
  if (!keeps) return;
  saved[channel] = norm;
  parameters.means[channel] = running_mean + step->norm_rate * (mean - running_mean);
  parameters.variances[channel] =
      running_variance + step->norm_rate * (variance - running_variance);
}

extern "C" __global__ void __launch_bounds__(Block::threads, Block::sharing)
    activate(const Step* step, const Vector* raw, const Vector* residual, const Moments* moments,
             NormParameters* parameters, ChannelNorm* saved, Vector* output) {
  NormScratch& scratch = *reinterpret_cast<NormScratch*>(shared_memory);
  const Dropout dropout(step);
  follow_earlier_kernels();
  Reader reader(raw, residual);
  ChannelNorm norms[8];
  if constexpr (Norm::present) find_norms(scratch, reader, step, moments, *parameters, saved);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    norms[i] = Norm::present ? scratch.channels[i] : ChannelNorm{1.f};
  }
  reader.each([&](int index, int image, Channels channels, const Channels& added) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& value = channels.values[i];
      value = activated(value * norms[i].gain + norms[i].shift);
      value = dropout.keeps(image, 8 * reader.group + i) ? value * KEPT_SCALE : 0.f;
      if constexpr (Norm::residual) value += added.values[i];
    }
    output[index] = channels.rounded();
  });
}
