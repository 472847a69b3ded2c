// Applies the optimizer to a block's slice of a layer with Update::here (gradient.cuh), whose
// gradient lies in shared memory. THREADS threads take its Quads in turn.
#pragma once
#include <gradient.cuh>

struct Rule {
  const Step* step;
  const Recipe* recipe;
};

template <class Layer, int THREADS>
struct SliceUpdate {
  using Own = GradientBlock<Layer>;

  static constexpr int RUN = 16 * Layer::InputPatch::groups;  // Quads that lie together
  static constexpr int QUADS = Layer::GradientPatch::groups * Own::TAPS * RUN;
  static constexpr int IN_FLIGHT = 8;

  const Own& block;

  __device__ void run(const Trained& trained, const Rule& rule, int thread) const {
    const Step step = *rule.step;
    const Recipe recipe = *rule.recipe;
    const Quad* gradient = reinterpret_cast<const Quad*>(Own::staged_gradient());
#pragma unroll 1
    for (int first = thread; first < QUADS; first += IN_FLIGHT * THREADS) {
      Parameters<Layer::Update::sgd> held[IN_FLIGHT];
      int indexes[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        indexes[i] = index_in_layer(first + i * THREADS);
        if (indexes[i] >= 0) held[i].load(trained, indexes[i]);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        if (indexes[i] < 0) continue;
        held[i].learn(gradient[first + i * THREADS], recipe, step, recipe.weight_share);
        held[i].store(trained, indexes[i]);
      }
    }
  }

  // Negative for a Quad that lies outside the slice or the layer.
  __device__ int index_in_layer(unsigned quad) const {
    const unsigned run = quad / RUN;
    const unsigned within = quad % RUN;
    const int index = 16 * (block.first_of_slice() + run * Layer::Input::groups) + within;
    const bool live = block.has_filters(run / Own::TAPS) && block.has_item(within / 16);
    return quad < QUADS && live ? index : -1;
  }
};
