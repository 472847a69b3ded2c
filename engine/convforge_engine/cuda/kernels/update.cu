// One launch that updates every weight: it adds up the partial gradients, applies the optimizer
// to the fp32 parameters, and refreshes their fp16 copy.
//
// Each block has a Task within one layer. Task::lanes neighbouring threads share out the partial
// gradients of four parameters, and the first of them does the update.
#include <ordering.cuh>

struct alignas(16) Quad {
  float values[4];
};

struct alignas(8) HalfQuad {
  HalfPair pairs[2];
};

// Positions and lengths are in Quads. Made by plan.py.
struct Task {
  int first;  // parameter
  int count;
  int first_partial;
  int partial_stride;
  int partials;
  int lanes;  // a power of two
};

__device__ inline Quad sum_partials(const Quad* partials, Task task, bool active) {
  constexpr int IN_FLIGHT = 8;
  Quad total{};
  for (int first = threadIdx.x & (task.lanes - 1); first < task.partials;
       first += IN_FLIGHT * task.lanes) {
    Quad parts[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int partial = first + i * task.lanes;
      const bool present = active && partial < task.partials;
      parts[i] = present ? load_fresh(partials + partial * task.partial_stride) : Quad{};
    }
#pragma unroll
    for (int i = 0; i < 4 * IN_FLIGHT; ++i) {
      total.values[i % 4] += parts[i / 4].values[i % 4];
    }
  }
  for (int distance = task.lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      total.values[i] += __shfl_xor_sync(0xffffffffu, total.values[i], distance);
    }
  }
  return total;
}

__device__ inline void adamw(float& parameter, float& first, float& second, float gradient,
                             const Recipe& recipe, const Step& step) {
  first += (1.f - recipe.momentum) * (gradient - first);
  second += (1.f - recipe.beta2) * (gradient * gradient - second);
  const float direction =
      first * step.first_correction / (sqrtf(second * step.second_correction) + recipe.epsilon);
  parameter -= step.learning_rate * (direction + recipe.weight_decay * parameter);
}

__device__ inline void sgd(float& parameter, float& velocity, float gradient, const Recipe& recipe,
                           const Step& step) {
  gradient += recipe.weight_decay * parameter;
  velocity = recipe.momentum * velocity + gradient;
  const float direction = recipe.nesterov ? gradient + recipe.momentum * velocity : velocity;
  parameter -= step.learning_rate * direction;
}

extern "C" __global__ void __launch_bounds__(Block::threads)
    update(const Step* step_row, const Recipe* job, const Task* tasks, const Quad* partials,
           Quad* parameters, Quad* first_moments, Quad* second_moments, HalfQuad* weights) {
  const Task task = load_fresh(tasks + blockIdx.x);
  const Step step = load_fresh(step_row);
  const Recipe recipe = load_fresh(job);
  const int own = threadIdx.x / task.lanes;
  const int index = task.first + own;
  const bool updates = own < task.count && own * task.lanes == threadIdx.x;
  Quad parameter{}, first{}, second{};
  if (updates) {
    parameter = load_fresh(parameters + index);
    first = load_fresh(first_moments + index);
    if constexpr (Optimizer::adamw) second = load_fresh(second_moments + index);
  }
  begin_work();
  const Quad total = sum_partials(partials + task.first_partial + own, task, own < task.count);
  near_end_of_work();
  if (!updates) return;

  float* values = parameter.values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float gradient = total.values[i] * recipe.inverse_batch_size;
    if constexpr (Optimizer::adamw) {
      adamw(values[i], first.values[i], second.values[i], gradient, recipe, step);
    } else {
      sgd(values[i], first.values[i], gradient, recipe, step);
    }
  }
  weights[index] = {to_half_pair(values[0], values[1]), to_half_pair(values[2], values[3])};
  parameters[index] = parameter;
  first_moments[index] = first;
  if constexpr (Optimizer::adamw) second_moments[index] = second;
}
