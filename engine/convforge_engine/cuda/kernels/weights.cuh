// Copies some of a layer's weights and biases to shared memory.
//
// Weights are 8x8 matrices, [filter group][tap][channel group], each with a Vector for each of its
// filters. The copy has the same layout, so a matrix fills the banks exactly once.
#pragma once
#include <box.cuh>

// WeightBox is filter groups, taps, channel groups and the 8 filters.
__device__ inline int staged_matrix(int filter_group, int tap, int channel_group) {
  return ((filter_group * WeightBox::size_b + tap) * WeightBox::size_c + channel_group) * 8;
}

// Matrices past the layer's last filter or channel are zero.
__device__ inline void start_weight_copy(Vector* staged, const Vector* weights, int filter_group,
                                         int channel_group) {
  const auto matrix = [](int filters, int tap, int channels) {
    return ((filters * WeightBox::size_b + tap) * Weights::channel_groups + channels) * 8;
  };
  const Walk<WeightBox> walk;
  const Point own = walk.own;
  const int filters = filter_group + own.a;
  const int channels = channel_group + own.c;
  const Vector* source = weights + matrix(filters, own.b, channels) + own.d;
  Vector* target = staged + staged_matrix(own.a, own.b, own.c) + own.d;
  walk.each([&](int, Point step) {
    const bool present = !Weights::overhang || (filters < Weights::filter_groups - step.a &&
                                                channels < Weights::channel_groups - step.c);
    start_copy<false>(target + staged_matrix(step.a, step.b, step.c),
                      source + matrix(step.a, step.b, step.c), present);
  });
}

// Copies SIZE Vectors of constants, such as biases, for each of GROUPS groups of channels. They go
// through shared memory because thousands of warps asking L2 for one line would queue there.
template <int GROUPS, int SIZE, int THREADS>
__device__ inline void start_constant_copy(Vector* staged, const Vector* constants, int first_group,
                                           int live_groups) {
#pragma unroll
  for (int first = 0; first < GROUPS * SIZE; first += THREADS) {
    const int own = first + thread_index();
    if (own >= GROUPS * SIZE) break;
    const int index = SIZE * first_group + own;
    start_copy<false>(staged + own, constants + index, index < SIZE * live_groups);
  }
}
