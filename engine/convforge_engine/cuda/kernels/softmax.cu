// The loss and its gradient from stored logits, for classifiers too large for classify.cu.
// Each warp takes one image, with the mean logits of its Loss::views views.
#include <loss.cuh>
#include <ordering.cuh>

extern "C" __global__ void __launch_bounds__(Block::threads)
    softmax(const Step* step, const Recipe* recipe, const Label* labels,
            const unsigned short* logits, unsigned short* logit_gradients, double* losses,
            int* predictions) {
  constexpr int ROW = 8 * divide_up(Loss::classes, 8);
  constexpr int COUNT = divide_up(Loss::classes, 32);
  const int image = (blockIdx.x * Block::threads + threadIdx.x) / 32;
  const float smoothing = Loss::training ? recipe->label_smoothing : 0.f;
  const int first = Loss::training ? 0 : step->position;
  follow_earlier_kernels();
  if (image >= Loss::images) return;
  const auto class_of = [](int i) { return 32 * i + static_cast<int>(thread_index() % 32); };
  const auto logit_of = [&](int i) {
    float total = 0.f;
#pragma unroll
    for (int view = 0; view < Loss::views; ++view) {
      total += from_half(logits[(image * Loss::views + view) * ROW + class_of(i)]);
    }
    return total * (1.f / Loss::views);
  };
  const Label label = labels[image * Loss::views];
  const auto softmax = softmax_of<32, COUNT>(label, smoothing, class_of, logit_of);
  for (int i = 0; Loss::training && class_of(i) < ROW; ++i) {
    logit_gradients[image * ROW + class_of(i)] = to_half(softmax.gradient(i));
  }
  softmax.score(losses, predictions, first + image, true);
}
