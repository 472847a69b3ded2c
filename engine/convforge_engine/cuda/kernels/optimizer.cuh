// SGD and AdamW, for update.cu and slice_update.cuh.
#pragma once
#include <hardware.cuh>

// Arrays with the same layout. `weights` is the parameters' fp16 copy.
struct Trained {
  Quad* parameters;
  Quad* first_moments;
  Quad* second_moments;
  HalfQuad* weights;
};

// Returns the direction in which SGD or Muon would move.
__device__ inline float accelerate(float& velocity, float gradient, const Recipe& recipe) {
  velocity = recipe.momentum * velocity + gradient;
  return recipe.nesterov ? gradient + recipe.momentum * velocity : velocity;
}

__device__ inline float adam_direction(float& first, float& second, float gradient,
                                       const Recipe& recipe, const Step& step) {
  first += (1.f - recipe.momentum) * (gradient - first);
  second += (1.f - recipe.beta2) * (gradient * gradient - second);
  return first * step.first_correction / (sqrtf(second * step.second_correction) + recipe.epsilon);
}

// Four parameters and their moments, in registers.
template <bool SGD>
struct Parameters {
  Quad own;
  Quad first;
  Quad second;

  __device__ void load(const Trained& from, int index) {
    own = load_fresh(from.parameters + index);
    first = load_fresh(from.first_moments + index);
    if constexpr (!SGD) second = load_fresh(from.second_moments + index);
  }

  // `total` is the gradient, summed over the batch.
  __device__ void learn(Quad total, const Recipe& recipe, const Step& step, float rate_share) {
    const float rate = step.learning_rate * rate_share;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float gradient = total.values[i] * recipe.inverse_batch_size;
      const float decay = recipe.weight_decay * own.values[i];
      const float direction =
          SGD ? accelerate(first.values[i], gradient + decay, recipe)
              : adam_direction(first.values[i], second.values[i], gradient, recipe, step) + decay;
      own.values[i] -= rate * direction;
    }
  }

  __device__ void store(const Trained& to, int index) const {
    const float* values = own.values;
    to.weights[index] = {to_half_pair(values[0], values[1]), to_half_pair(values[2], values[3])};
    to.parameters[index] = own;
    to.first_moments[index] = first;
    if constexpr (!SGD) to.second_moments[index] = second;
  }
};
