// One launch that updates every weight: it adds up the partial gradients, applies the optimizer
// to the fp32 parameters, and refreshes their fp16 copy.
//
// Filters that Muon trains get only their momentum here, and leave a direction for muon.cuh.
//
// Each block has a Task: up to 2^width_bits Quads of one layer. Its threads form rows of that
// width, which share out the partial gradients. The first row adds them up and does the update.
#include <ordering.cuh>

// Positions and lengths are in Quads. Made by updates.py.
struct alignas(16) Task {
  int first;  // parameter
  int count;
  int first_partial;
  int partial_stride;
  int partials;
  int width_bits;
  int muon;
  float rate_share;
};

__device__ inline Quad sum_partials(const Quad* partials, Task task, bool active) {
  if (task.partials == 1) return active ? load_fresh(partials) : Quad{};
  constexpr int IN_FLIGHT = 8;
  const int row = threadIdx.x >> task.width_bits;
  const int rows = Block::threads >> task.width_bits;
  Quad total{};
#pragma unroll 1
  for (int first = row; active && first < task.partials; first += IN_FLIGHT * rows) {
    Quad parts[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int partial = first + i * rows;
      parts[i] =
          partial < task.partials ? load_fresh(partials + partial * task.partial_stride) : Quad{};
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      total = total + parts[i];
    }
  }
  if (rows == 1) return total;

  Quad* totals = reinterpret_cast<Quad*>(shared_memory) + threadIdx.x;
  *totals = total;
  __syncthreads();
#pragma unroll 4
  for (int other = 1; row == 0 && other < rows; ++other) {
    total = total + totals[other << task.width_bits];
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

// Returns the direction in which SGD or Muon would move.
__device__ inline float accelerate(float& velocity, float gradient, const Recipe& recipe) {
  velocity = recipe.momentum * velocity + gradient;
  return recipe.nesterov ? gradient + recipe.momentum * velocity : velocity;
}

extern "C" __global__ void __launch_bounds__(Block::threads)
    update(const Step* step_row, const Recipe* job, const Task* tasks, const Quad* partials,
           Quad* parameters, Quad* first_moments, Quad* second_moments, HalfQuad* weights,
           Quad* directions) {
  const Task task = tasks[blockIdx.x];
  Step step = *step_row;
  step.learning_rate *= task.rate_share;
  const Recipe recipe = *job;
  const int own = threadIdx.x & ((1 << task.width_bits) - 1);
  const int index = task.first + own;
  const bool updates = threadIdx.x < task.count;
  const bool muon = Optimizer::muon && task.muon;
  Quad parameter{}, first{}, second{};
  if (updates) {
    if (!muon) parameter = load_fresh(parameters + index);
    first = load_fresh(first_moments + index);
    if (!muon && !Optimizer::sgd) second = load_fresh(second_moments + index);
  }
  follow_earlier_kernels();
  const Quad total = sum_partials(partials + task.first_partial + own, task, own < task.count);
  if (!updates) return;

  float* values = parameter.values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float gradient = total.values[i] * recipe.inverse_batch_size;
    if (muon) {
      values[i] = accelerate(first.values[i], gradient, recipe);
    } else if (Optimizer::sgd) {
      const float decayed = gradient + recipe.weight_decay * values[i];
      values[i] -= step.learning_rate * accelerate(first.values[i], decayed, recipe);
    } else {
      adamw(values[i], first.values[i], second.values[i], gradient, recipe, step);
    }
  }
  if (!muon)
    weights[index] = {to_half_pair(values[0], values[1]), to_half_pair(values[2], values[3])};
  (muon ? directions : parameters)[index] = parameter;
  first_moments[index] = first;
  if (!muon && !Optimizer::sgd) second_moments[index] = second;
}
