// The whole last layer in one launch: logits, loss, and the gradient at the layer's input.
//
// A block takes 8 images, and keeps their features and all the weights in shared memory. Its 8
// warps share out the features for both products, and take an image each for the loss.
#include <gate.cuh>
#include <loss.cuh>
#include <matrix.cuh>
#include <ordering.cuh>

constexpr int WARPS = 8;
constexpr int CLASS_TILES = StagedWeights::rows / 16;
constexpr int FEATURE_TILES = StagedWeights::groups / 2;
constexpr int STRIDE = StagedWeights::row_stride;
constexpr int CLASS_GROUPS = divide_up(Loss::classes, 8);

struct Shared {
  Vector weights[StagedWeights::rows * STRIDE];
  Vector features[8 * STRIDE];
  Vector logit_gradients[8][2 * CLASS_TILES + 1];
  float partial_logits[WARPS][8][16 * CLASS_TILES + 4];  // the 4 spread a tile over the banks
};
static_assert(sizeof(Shared) == Block::shared_bytes && Block::threads == 32 * WARPS);

__device__ inline void multiply_forward(Shared& shared, int warp, int lane) {
  Sums sums[CLASS_TILES] = {};
#pragma unroll 4
  for (int tile = warp; tile < FEATURE_TILES; tile += WARPS) {
    HalfPair features[2];
    load_matrices<false>(features, &shared.features[lane % 8 * STRIDE + 2 * tile + lane / 8 % 2]);
#pragma unroll
    for (int classes = 0; classes < CLASS_TILES; ++classes) {
      HalfPair weights[4];
      const int row = 16 * classes + lane % 16;
      load_matrices<false>(weights, &shared.weights[row * STRIDE + 2 * tile + lane / 16]);
      multiply_add(sums[classes], weights, features);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * CLASS_TILES; ++i) {
    const int image = lane % 4 * 2 + i % 2;
    shared.partial_logits[warp][image][i / 2 * 8 + lane / 4] = sums[i / 4].values[i % 4];
  }
}

__device__ inline void multiply_backward(Shared& shared, int warp, int lane, HalfPair* gradient) {
  const int image = 8 * blockIdx.x + lane / 4;
  HalfPair logit_gradients[CLASS_TILES][2];
#pragma unroll
  for (int classes = 0; classes < CLASS_TILES; ++classes) {
    load_matrices<false>(logit_gradients[classes],
                         &shared.logit_gradients[lane % 8][2 * classes + lane / 8 % 2]);
  }
#pragma unroll 4
  for (int tile = warp; tile < FEATURE_TILES; tile += WARPS) {
    Sums sums{};
#pragma unroll
    for (int classes = 0; classes < CLASS_TILES; ++classes) {
      HalfPair weights[4];
      const int row = 16 * classes + lane / 16 * 8 + lane % 8;
      load_matrices<true>(weights, &shared.weights[row * STRIDE + 2 * tile + lane / 8 % 2]);
      multiply_add(sums, weights, logit_gradients[classes]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int group = 2 * tile + half;
      const HalfPair feature = shared.features[lane / 4 * STRIDE + group].pairs[lane % 4];
      const HalfPair pair = gated(scaled_gradient(sums, half), feature);
      if (image < Loss::images && group < Features::groups) {
        gradient[(image * Features::groups + group) * 4 + lane % 4] = pair;
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(Block::threads)
    classify(const Step* step, const Recipe* recipe, const int* labels, const Vector* features,
             const Vector* weights, const float* biases, unsigned short* logit_gradients,
             HalfPair* feature_gradients, double* losses, int* predictions) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const int warp = thread_index() / 32;
  const int lane = thread_index() % 32;
  const int image = 8 * blockIdx.x + warp;
  const float smoothing = Loss::training ? load_fresh(&recipe->label_smoothing) : 0.f;
  const int first = Loss::training ? 0 : load_fresh(&step->position);

  if constexpr (!Order::weights_ready) begin_work();
  start_matrix_copy<Weights, StagedWeights>(shared.weights, weights, 0, 0);
  float own_logits[divide_up(Loss::classes, 32)];
#pragma unroll
  for (int i = 0; i < divide_up(Loss::classes, 32); ++i) {
    own_logits[i] = load_fresh(biases + min(32 * i + lane, Loss::classes - 1));
  }
  if constexpr (Order::weights_ready) begin_work();
  start_matrix_copy<Features, StagedFeatures>(shared.features, features, 8 * blockIdx.x, 0);
  const int label = load_fresh(labels + min(image, Loss::images - 1));
  wait_for_copies();
  __syncthreads();
  near_end_of_work();
  multiply_forward(shared, warp, lane);
  __syncthreads();

  float* logits = shared.partial_logits[0][warp];
#pragma unroll
  for (int i = 0; i < divide_up(Loss::classes, 32); ++i) {
    const int c = 32 * i + lane;
    if (c >= Loss::classes) break;
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      own_logits[i] += shared.partial_logits[other][warp][c];
    }
    logits[c] = own_logits[i];
  }
  // A warp with no image leaves its row unset; that spoils only a column that is never stored.
  if (image < Loss::images) {
    cross_entropy(
        label, smoothing, {losses, predictions, first + image}, [&](int c) { return logits[c]; },
        16 * CLASS_TILES,
        [&](int c, unsigned short gradient) {
          reinterpret_cast<unsigned short*>(shared.logit_gradients[warp])[c] = gradient;
          if (c < 8 * CLASS_GROUPS) logit_gradients[image * 8 * CLASS_GROUPS + c] = gradient;
        });
  }
  if constexpr (Loss::passes_gradient_back) {
    __syncthreads();
    multiply_backward(shared, warp, lane, feature_gradients);
  }
}
