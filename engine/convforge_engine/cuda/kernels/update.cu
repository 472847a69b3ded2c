// One launch that adds up the partial gradients, applies the optimizer to the fp32 parameters, and
// refreshes their fp16 copy. It leaves out the weights that slice_update.cuh has updated.
//
// Filters that Muon trains get only their momentum here, and leave a direction for muon.cuh.
//
// Each block has a Task: up to 2^width_bits Quads of one layer. Its threads form rows of that
// width, which share out the partial gradients. The first row adds them up and does the update.
#include <optimizer.cuh>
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
  int biases;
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

extern "C" __global__ void __launch_bounds__(Block::threads)
    update(const Step* step_row, const Recipe* job, const Task* tasks, const Quad* partials,
           Quad* parameters, Quad* first_moments, Quad* second_moments, HalfQuad* weights,
           Quad* directions) {
  const Trained trained = {parameters, first_moments, second_moments, weights};
  const Task task = tasks[blockIdx.x];
  const Step step = *step_row;
  const Recipe recipe = *job;
  const float rate_share = task.biases ? recipe.bias_share : recipe.weight_share;
  const int column = threadIdx.x & ((1 << task.width_bits) - 1);
  const int index = task.first + column;
  const bool updates = threadIdx.x < task.count;
  const bool muon = Optimizer::muon && task.muon;
  Parameters<Optimizer::sgd> held{};
  if (updates && muon) held.first = load_fresh(first_moments + index);
  if (updates && !muon) held.load(trained, index);
  follow_earlier_kernels();
  Quad total = sum_partials(partials + task.first_partial + column, task, column < task.count);
  if (!updates) return;

  if (muon) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float gradient = total.values[i] * recipe.inverse_batch_size;
      total.values[i] = accelerate(held.first.values[i], gradient, recipe);
    }
    directions[index] = total;
    first_moments[index] = held.first;
  } else {
    held.learn(total, recipe, step, rate_share);
    held.store(trained, index);
  }
}
