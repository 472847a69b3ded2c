// Softmax and cross-entropy for one image, by LANES neighbouring lanes with COUNT classes each.
#pragma once
#include <hardware.cuh>

// class_of(i) and logit_of(i) give a lane's i-th class and its logit. Classes past the last are
// padding, and their logits are not read.
template <int LANES, int COUNT, class ClassOf, class LogitOf>
class Softmax {
 public:
  __device__ Softmax(Label label, float smoothing, ClassOf class_of, LogitOf logit_of)
      : label(label), smoothing(smoothing), class_of(class_of), logit_of(logit_of) {
    largest = reduce(-3e38f, logit_of, [](float a, float b) { return fmaxf(a, b); });
    total = sum([&](int i) { return __expf(logit_of(i) - largest); });
  }

  // Not divided by the batch size, which would underflow fp16: the update does that.
  __device__ float gradient(int i) const {
    if (class_of(i) >= Loss::classes) return 0.f;
    return label.weight * (__expf(logit_of(i) - largest) * (1.f / total) - target(i));
  }

  // In training, `losses` has a running total for each slot of the batch. In evaluation, it and
  // `predictions` have an entry for each image of the split.
  __device__ void score(double* losses, int* predictions, int index, bool live) const {
    const bool writes = live && thread_index() % LANES == 0;
    const float loss =
        __logf(total) + sum([&](int i) { return target(i) * (largest - logit_of(i)); });
    if constexpr (Loss::training) {
      // A total has one writer a step, so it repeats; the atomic only spares waiting for a load.
      if (writes) atomicAdd(losses + index, static_cast<double>(label.weight * loss));
    } else {
      const auto candidate = [&](int i) {
        return logit_of(i) == largest ? class_of(i) : Loss::classes - 1;
      };
      const int prediction =
          reduce(Loss::classes - 1, candidate, [](int a, int b) { return min(a, b); });
      if (writes) losses[index] = loss;
      if (writes) predictions[index] = prediction;
    }
  }

 private:
  __device__ float target(int i) const {
    return (class_of(i) == label.index ? 1.f - smoothing : 0.f) + smoothing * (1.f / Loss::classes);
  }

  template <class T, class Term, class Combine>
  __device__ T reduce(T value, Term term, Combine combine) const {
#pragma unroll 32
    for (int i = 0; i < COUNT; ++i) {
      if (class_of(i) < Loss::classes) value = combine(value, term(i));
    }
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    return value;
  }

  template <class Term>
  __device__ float sum(Term term) const {
    return reduce(0.f, term, [](float a, float b) { return a + b; });
  }

  Label label;
  float smoothing;
  ClassOf class_of;
  LogitOf logit_of;
  float largest;
  float total;
};

template <int LANES, int COUNT, class ClassOf, class LogitOf>
__device__ inline auto softmax_of(Label label, float smoothing, ClassOf class_of,
                                  LogitOf logit_of) {
  return Softmax<LANES, COUNT, ClassOf, LogitOf>(label, smoothing, class_of, logit_of);
}
