// Picks several steps' batches from the resident uint8 dataset, augmented and normalised.
//
// An image has too few channels to fill a tensor core, so each output pixel takes Fold::values
// consecutive values of the image as its channels: a 5x5x1 filter then works as 5x1x8, and a
// dense first layer gets the whole image as one pixel.
//
// Block (x, y) makes band y of image x, counting through one batch after another. It prepares
// the band's rows in shared memory (RowBox: rows, columns with their padding), then folds them
// (FoldBox: groups, rows, columns). A colour batch (types.cuh) would grow fourfold, so it is stored
// as prepared, and patch.cuh folds it.
//
// This kernel alone runs beside its predecessor, and only waits at its end. The two count as one in
// ordering.cuh, since the next kernel's wait then covers both.
#include <box.cuh>
#include <randomness.cuh>

struct Channel {
  float scale;
  float offset;
};

struct alignas(16) Pick {
  unsigned index;
  Changes change;
};

constexpr int ROW_VALUES = RowBox::size_d * Image::channels;

struct Shared {
  Pick pick;
  unsigned short values[Output::fold > 0 ? 1 : RowBox::size_c * ROW_VALUES];
};
static_assert(sizeof(Shared) == Block::shared_bytes);

// In evaluation, an image's views lie side by side, in the order of `Views.changes` in spec.py.
__device__ inline Pick pick(const Step& step, const Recipe& recipe, unsigned slot, unsigned count) {
  const unsigned position = (step.position + slot / Views::count) % count;
  if constexpr (Fold::training) {
    const unsigned index = shuffled(step.order_key, position, count);
    return {index, augmentation(recipe, step, slot, index)};
  }
  const int move = slot % Views::count / (1 + Views::flip);
  const int offset = move == 0 ? 0 : move == 1 ? Views::shift : -Views::shift;
  return {position, {offset, offset, Views::flip && slot % 2 == 1, 1.f, 0.f}};
}

__device__ inline bool within(int position, int start, unsigned length) {
  return static_cast<unsigned>(position - start) < length;
}

// Calls store(row of the band, column, its channels in fp16) for each of this thread's pixels.
template <class Store>
__device__ inline void prepare_rows(Pick pick, const unsigned char* images,
                                    const Channel (&channels)[Image::channels], Store store) {
  const auto [index, change] = pick;
  const unsigned char* image =
      images + 1ull * index * Image::height * Image::width * Image::channels;
  const int hole_top = static_cast<int>(change.hole_row * Image::height) - change.hole_side / 2;
  const int hole_left = static_cast<int>(change.hole_column * Image::width) - change.hole_side / 2;
  const Walk<RowBox> walk;
  unsigned char pixels[Walk<RowBox>::TURNS][Image::channels];
  walk.each([&](int turn, Point step) {
    const int row = blockIdx.y * RowBox::size_c + walk.own.c + step.c;
    const int column = walk.own.d + step.d - Fold::padding;
    const int mirrored = change.mirrored ? Image::width - 1 - column : column;
    const int y = min(max(row + change.row_offset, 0), Image::height - 1);
    const int x = min(max(mirrored + change.column_offset, 0), Image::width - 1);
#pragma unroll
    for (int channel = 0; channel < Image::channels; ++channel) {
      pixels[turn][channel] = __ldg(image + (y * Image::width + x) * Image::channels + channel);
    }
  });
  walk.each([&](int turn, Point step) {
    const int column = walk.own.d + step.d;
    const int row = blockIdx.y * RowBox::size_c + walk.own.c + step.c;
    const bool hidden = within(row, hole_top, change.hole_side) &&
                        within(column - Fold::padding, hole_left, change.hole_side);
    const bool inside = within(column - Fold::padding, 0, Image::width) && !hidden;
    unsigned values[Image::channels];
#pragma unroll
    for (int channel = 0; channel < Image::channels; ++channel) {
      const auto [scale, offset] = channels[channel];
      values[channel] = to_half(inside ? pixels[turn][channel] * (scale * change.gain) +
                                             (offset * change.gain + change.lift)
                                       : 0.f);
    }
    store(walk.own.c + step.c, column, values);
  });
}

__device__ inline void fold_rows(const Shared& shared, Vector* output) {
  const Walk<FoldBox> walk;
  walk.each([&](int, Point step) {
    const int own_group = walk.own.b + step.b;
    const int own_row = walk.own.c + step.c;
    const int column = walk.own.d + step.d;
    const int group = own_group + (Fold::whole_image ? blockIdx.y * FoldBox::size_b : 0);
    const int row = own_row + (Fold::whole_image ? 0 : blockIdx.y * FoldBox::size_c);
    if (group >= Output::groups || row >= Output::height) return;
    const unsigned short* from =
        shared.values + own_row * ROW_VALUES + column * Image::channels + 8 * own_group;
    Vector vector{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (8 * group + i < Fold::values)
        vector.pairs[i / 2] |= static_cast<unsigned>(from[i]) << i % 2 * 16;
    }
    output[(group * Output::height + row) * Output::width + column] = vector;
  });
}

// Each step's batch starts on a whole Vector.
__device__ inline void store_colour_pixel(Vector* batches, int row, int column,
                                          const unsigned* values) {
  constexpr int PIXELS = Output::height * RowBox::size_d;
  Vector* batch = batches + blockIdx.x / Output::images * divide_up(Output::images * PIXELS, 2);
  const int index = blockIdx.x % Output::images * PIXELS + row * RowBox::size_d + column;
  if (row < Output::height)
    reinterpret_cast<HalfQuad*>(batch)[index] = {values[0] | values[1] << 16, values[2]};
}

extern "C" __global__ void __launch_bounds__(Block::threads)
    gather(const Step* steps, const Recipe* recipe, const Channel* normalisation,
           const unsigned* split_size, const unsigned char* images, const int* labels,
           const float* class_weights, Vector* batches, Label* batch_labels) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const unsigned image = blockIdx.x;
  let_next_kernel_start();
  if (thread_index() == 0) {
    shared.pick = pick(steps[image / Output::images], *recipe, image % Output::images, *split_size);
  }
  Channel channels[Image::channels];
#pragma unroll
  for (int channel = 0; channel < Image::channels; ++channel) {
    channels[channel] = normalisation[channel];
  }
  __syncthreads();
  const int label = labels[shared.pick.index];
  prepare_rows(shared.pick, images, channels, [&](int row, int column, const unsigned* values) {
    if constexpr (Output::fold > 0) {
      store_colour_pixel(batches, blockIdx.y * RowBox::size_c + row, column, values);
    } else {
#pragma unroll
      for (int channel = 0; channel < Image::channels; ++channel) {
        shared.values[row * ROW_VALUES + column * Image::channels + channel] = values[channel];
      }
    }
  });
  const float weight = Fold::training ? class_weights[label] : 1.f;
  if constexpr (Output::fold == 0) {
    __syncthreads();
    fold_rows(shared, batches + image * Output::groups * Output::height * Output::width);
  }
  if (blockIdx.y == 0 && thread_index() == 0) batch_labels[image] = {label, weight};
  if (image == 0 && blockIdx.y == 0 && thread_index() == 0) wait_for_earlier_kernels();
}
