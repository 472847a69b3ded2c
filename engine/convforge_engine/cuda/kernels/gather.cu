// Picks a batch from the resident uint8 dataset, then augments and normalises it.
//
// An image has too few channels to fill a tensor core, so each output pixel takes the channels
// of Fold::height x Fold::width source pixels: a 5x5x1 filter then works as 5x1x8, and a dense
// first layer gets the whole image as one pixel.
//
// Block (x, y) makes part y of the batch's image x. A thread makes one Vector at a time.
#include <ordering.cuh>
#include <randomness.cuh>

struct Channel {
  float mean;
  float inverse_deviation;
};

// The augmented, normalised image, with zeros to its left and right.
struct Picture {
  const unsigned char* pixels;
  Augmentation change;
  Channel channels[Image::channels];

  __device__ float at(int row, int column, int channel) const {
    const int mirrored = change.mirrored ? Image::width - 1 - column : column;
    const int y = min(max(row + change.row_offset, 0), Image::height - 1);
    const int x = min(max(mirrored + change.column_offset, 0), Image::width - 1);
    const float pixel = __ldg(&pixels[(y * Image::width + x) * Image::channels + channel]);
    Channel scale = channels[0];
#pragma unroll
    for (int other = 1; other < Image::channels; ++other) {
      if (other == channel) scale = channels[other];  // indexing would leave the registers
    }
    const bool inside = column >= 0 && column < Image::width;
    return inside ? (pixel - scale.mean) * scale.inverse_deviation : 0.f;
  }

  __device__ float folded(int row, int column, int channel) const {
    const int tap = channel / Image::channels;
    if (tap >= Fold::height * Fold::width) return 0.f;
    return at(row + tap / Fold::width, column + tap % Fold::width - Fold::padding,
              channel % Image::channels);
  }
};

extern "C" __global__ void __launch_bounds__(Block::threads)
    gather(const Step* step_row, const Recipe* job, const Channel* channels,
           const unsigned* split_size, const unsigned char* images, const int* labels,
           Vector* batch, int* batch_labels) {
  begin_work();
  near_end_of_work();
  const Step step = load_fresh(step_row);
  const unsigned count = load_fresh(split_size);
  const int slot = blockIdx.x;
  unsigned index = (step.position + slot) % count;

  Picture picture{};
  if constexpr (Fold::training) {
    const Recipe recipe = load_fresh(job);
    index = shuffled(step.order_key, index, count);
    picture.change = augmentation(step.noise_key, slot, recipe.shift);
    picture.change.mirrored &= recipe.flip != 0;
  }
  picture.pixels = images + 1ull * index * Image::height * Image::width * Image::channels;
#pragma unroll
  for (int channel = 0; channel < Image::channels; ++channel) {
    picture.channels[channel] = load_fresh(&channels[channel]);
  }
  if (blockIdx.y == 0 && threadIdx.x == 0) batch_labels[slot] = __ldg(&labels[index]);

  constexpr int PIXELS = Output::height * Output::width;
  constexpr int VECTORS = Output::groups * PIXELS;
#pragma unroll 2
  for (int i = blockIdx.y * Block::threads + threadIdx.x; i < VECTORS;
       i += gridDim.y * Block::threads) {
    const int channel = Output::groups == 1 ? 0 : 8 * (i / PIXELS);
    const int row = i % PIXELS / Output::width;
    const int column = i % Output::width;
    Vector vector;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      vector.pairs[pair] = to_half_pair(picture.folded(row, column, channel + 2 * pair),
                                        picture.folded(row, column, channel + 2 * pair + 1));
    }
    batch[slot * VECTORS + i] = vector;
  }
  end_work();
}
