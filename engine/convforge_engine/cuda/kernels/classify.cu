// The whole last layer in one launch: logits, loss, and the gradient at the layer's input.
//
// A block takes 8 images, and keeps their features and all the weights in shared memory. Its warps
// share out the features for both products. In between, every warp works out the same softmax, in
// the layout that its second product needs: lane l has classes 2 (l % 4) and the next, of each
// group, for image l / 4.
#include <gate.cuh>
#include <loss.cuh>
#include <ordering.cuh>
#include <weights.cuh>

constexpr int WARPS = Block::threads / 32;
constexpr int CLASS_TILES = WeightBox::size_a / 2;
constexpr int FEATURE_TILES = WeightBox::size_c / 2;
constexpr int OWN_TILES = divide_up(FEATURE_TILES, WARPS);
constexpr int GROUPS = Weights::channel_groups;

struct Shared {
  Vector weights[WeightBox::size_a * WeightBox::size_c * 8];
  Vector features[8][WeightBox::size_c + 1];  // an odd stride spreads the images over the banks
  float2 biases[2 * CLASS_TILES][4];
  float2 partial_logits[WARPS][2 * CLASS_TILES][32];
};
static_assert(sizeof(Shared) == Block::shared_bytes);

// Calls visit(tile) for each of this warp's tiles of 16 features.
template <class Visit>
__device__ inline void for_own_features(Visit visit) {
#pragma unroll 8
  for (int turn = 0; turn < OWN_TILES; ++turn) {
    const int tile = turn * WARPS + thread_index() / 32;
    if (FEATURE_TILES % WARPS == 0 || tile < FEATURE_TILES) visit(tile);
  }
}

// The images are the rows of this product, and the lower 8 of its 16 rows go unused.
__device__ inline void multiply_forward(Shared& shared, int warp, int lane) {
  Sums sums[2 * CLASS_TILES] = {};
  for_own_features([&](int tile) {
    HalfPair features[2];
    load_matrices<false>(features, &shared.features[lane % 8][2 * tile + lane / 8 % 2]);
#pragma unroll
    for (int group = 0; group < Weights::filter_groups; ++group) {
      HalfPair weights[2];
      load_matrices<false>(weights, shared.weights + staged_matrix(group, 0, 2 * tile) + lane % 16);
      multiply_add(sums[group], {features[0], 0, features[1], 0}, weights);
    }
  });
#pragma unroll
  for (int group = 0; group < Weights::filter_groups; ++group) {
    shared.partial_logits[warp][group][lane] = {sums[group].values[0], sums[group].values[1]};
  }
}

__device__ inline void multiply_backward(const Shared& shared, int lane,
                                         const HalfPair (&logit_gradients)[CLASS_TILES][2],
                                         HalfPair* own_gradients, bool live) {
  for_own_features([&](int tile) {
    Sums sums{};
#pragma unroll
    for (int classes = 0; classes < CLASS_TILES; ++classes) {
      HalfPair weights[4];
      const int matrix = staged_matrix(2 * classes + lane / 16, 0, 2 * tile);
      load_matrices<true>(weights, shared.weights + matrix + lane % 16);
      multiply_add(sums, weights, logit_gradients[classes]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int group = 2 * tile + half;
      const HalfPair feature = shared.features[lane / 4][group].pairs[lane % 4];
      const HalfPair pair = gated(transposed(scaled_gradient(sums, half)), feature);
      if (live && (GROUPS % 2 == 0 || group < GROUPS)) own_gradients[4 * group] = pair;
    }
  });
}

__device__ inline void start_feature_copy(Shared& shared, const Vector* features) {
  const Walk<FeatureBox> walk;
  const int image = 8 * blockIdx.x + walk.own.c;
  walk.each([&](int, Point step) {
    const int group = walk.own.d + step.d;
    start_copy<true>(&shared.features[walk.own.c + step.c][group],
                     features + (image + step.c) * GROUPS + group,
                     image + step.c < Loss::images && group < GROUPS);
  });
}

extern "C" __global__ void __launch_bounds__(Block::threads)
    classify(const Step* step, const Recipe* recipe, const Label* labels, const Vector* features,
             const Vector* weights, const Vector* biases, HalfPair* logit_gradients,
             HalfPair* feature_gradients, double* losses, int* predictions) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const int warp = thread_index() / 32;
  const int lane = thread_index() % 32;
  const int image = 8 * blockIdx.x + lane / 4;
  const bool live = image < Loss::images;
  const float smoothing = Loss::training ? recipe->label_smoothing : 0.f;
  const int first = Loss::training ? 0 : step->position;

  if constexpr (Order::first) follow_earlier_kernels();
  start_weight_copy(shared.weights, weights, 0, 0);
  start_constant_copy<2 * CLASS_TILES, 2, Block::threads>(reinterpret_cast<Vector*>(shared.biases),
                                                          biases, 0, Weights::filter_groups);
  if constexpr (!Order::first) follow_earlier_kernels();
  start_feature_copy(shared, features);
  const Label label = live ? labels[image] : Label{};
  wait_for_copies();
  __syncthreads();
  multiply_forward(shared, warp, lane);
  __syncthreads();

  float logits[4 * CLASS_TILES] = {};
#pragma unroll
  for (int i = 0; i < Weights::filter_groups * (WARPS + 1); ++i) {
    const int group = i / (WARPS + 1);
    const int other = i % (WARPS + 1);
    const float2 part =
        other < WARPS ? shared.partial_logits[other][group][lane] : shared.biases[group][lane % 4];
    logits[2 * group] += part.x;
    logits[2 * group + 1] += part.y;
  }
  const auto softmax = softmax_of<4, 2 * Weights::filter_groups>(
      label, smoothing, [&](int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; },
      [&](int i) { return logits[i]; });

  if constexpr (Loss::training) {
    HalfPair gradients[CLASS_TILES][2] = {};
#pragma unroll
    for (int group = 0; group < Weights::filter_groups; ++group) {
      const HalfPair pair =
          to_half_pair(softmax.gradient(2 * group), softmax.gradient(2 * group + 1));
      gradients[group / 2][group % 2] = pair;
      if (live && warp == 0)
        logit_gradients[(image * Weights::filter_groups + group) * 4 + lane % 4] = pair;
    }
    if constexpr (Loss::passes_gradient_back) {
      multiply_backward(shared, lane, gradients, feature_gradients + image * GROUPS * 4 + lane % 4,
                        live);
    }
  }
  if (warp == WARPS - 1) softmax.score(losses, predictions, first + image, live);
}
