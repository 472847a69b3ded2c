// The loss and its gradient from stored logits, for classifiers too large for classify.cu.
// Each warp takes one image.
#include <loss.cuh>
#include <ordering.cuh>

extern "C" __global__ void __launch_bounds__(Block::threads)
    softmax(const Step* step, const Recipe* recipe, const int* labels, const unsigned short* logits,
            unsigned short* logit_gradients, double* losses, int* predictions) {
  constexpr int ROW = 8 * divide_up(Loss::classes, 8);
  const int image = (blockIdx.x * Block::threads + threadIdx.x) / 32;
  const float smoothing = Loss::training ? load_fresh(&recipe->label_smoothing) : 0.f;
  const int first = Loss::training ? 0 : load_fresh(&step->position);
  begin_work();
  near_end_of_work();
  if (image >= Loss::images) return;
  cross_entropy(
      labels[image], smoothing, {losses, predictions, first + image},
      [&](int c) { return from_half(logits[image * ROW + c]); }, ROW,
      [&](int c, unsigned short gradient) { logit_gradients[image * ROW + c] = gradient; });
}
