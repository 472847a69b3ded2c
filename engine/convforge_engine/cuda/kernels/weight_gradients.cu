// The gradients of several layers' weights and biases, summed over the batch. Each Layer has its
// own range of blocks and its own tiling (gradient.cuh). WeightGradient is that of
// warp_gradient.cuh or of warpgroup_gradient.cuh.
#include <gradient.cuh>

struct Arguments {
  Rule rule;
  Buffers layers[LAYER_COUNT];
};

template <int INDEX = LAYER_COUNT - 1>
__device__ inline void run_own_layer(const Arguments& arguments) {
  if (static_cast<int>(blockIdx.x) >= Layer<INDEX>::first_block) {
    WeightGradient<Layer<INDEX>>().run(arguments.layers[INDEX], arguments.rule);
  } else if constexpr (INDEX > 0) {
    run_own_layer<INDEX - 1>(arguments);
  }
}

extern "C" __global__ void __launch_bounds__(Block::threads, 1)
    weight_gradients(const Arguments arguments) {
  run_own_layer(arguments);
}
