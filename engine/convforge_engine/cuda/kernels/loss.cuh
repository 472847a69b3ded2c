// Softmax and cross-entropy for one image, by one warp. Lane l owns classes l, l + 32, and so on.
#pragma once
#include <hardware.cuh>

template <class T, class Combine>
__device__ inline T across_classes(T value, Combine combine) {
#pragma unroll
  for (int distance = Loss::classes > 16 ? 16 : 8; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  }
  return value;
}

// In training, `losses` has a running total for each slot of the batch. In evaluation, it and
// `predictions` have an entry for each image of the split.
struct Scores {
  double* losses;
  int* predictions;
  int index;
};

// Reads logit(c) for each class. In training, calls store(c, gradient) for c below `stored`.
// The gradient is not divided by the batch size, which would underflow fp16: the update does it.
template <class Logit, class Store>
__device__ inline void cross_entropy(int label, float smoothing, Scores scores, Logit logit,
                                     int stored, Store store) {
  const int lane = thread_index() % 32;
  const auto add = [](float a, float b) { return a + b; };
  float largest = -3e38f;
  for (int c = lane; c < Loss::classes; c += 32) {
    largest = fmaxf(largest, logit(c));
  }
  largest = across_classes(largest, [](float a, float b) { return fmaxf(a, b); });

  const auto target = [&](int c) {
    return (c == label ? 1.f - smoothing : 0.f) + smoothing / Loss::classes;
  };
  float total = 0.f;
  float expected_logit = 0.f;
  int prediction = Loss::classes - 1;
  for (int c = lane; c < Loss::classes; c += 32) {
    total += __expf(logit(c) - largest);
    expected_logit += target(c) * (logit(c) - largest);
    if (logit(c) == largest) prediction = min(prediction, c);
  }
  total = across_classes(total, add);
  const float loss = __logf(total) - across_classes(expected_logit, add);

  if constexpr (Loss::training) {
    for (int c = lane; c < stored; c += 32) {
      const bool real = c < Loss::classes;
      store(c, to_half(real ? __fdividef(__expf(logit(c) - largest), total) - target(c) : 0.f));
    }
    // Each total has one writer a step, so the result repeats; an atomic spares waiting for a load.
    if (lane == 0) atomicAdd(scores.losses + scores.index, static_cast<double>(loss));
  } else {
    prediction = across_classes(prediction, [](int a, int b) { return min(a, b); });
    if (lane == 0) {
      scores.losses[scores.index] = loss;
      scores.predictions[scores.index] = prediction;
    }
  }
}
