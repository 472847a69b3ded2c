// What the two main loops of weight_gradients.cu share: a block's place, and its loaders.
//
// Block (worker, slice) of a layer sums tiles worker, worker + Cells::workers, and so on
// (patch.cuh) into one partial gradient, which update.cu adds to the others in a fixed order. A
// slice is GradientPatch::groups of filters and InputPatch::groups of channels, with every tap.
//
// A layer with many weights has one worker and Update::here. A block then leaves its slice's
// gradient in shared memory, for slice_update.cuh; only the biases' go to update.cu.
//
// The depth of the products is cells, 16 at a time. A warp owns Warp::filter_tiles x 16 filters
// and Warp::items items, each a filter column and a group, with all the filter's rows: so one
// load of an input row serves them all.
#pragma once
#include <optimizer.cuh>
#include <patch.cuh>

struct Buffers {
  const Vector* input;
  const Vector* output_gradient;
  const Places* places;
  float* partials;
  Trained trained;
};

template <class Layer>
struct GradientBlock {
  using Cells = Layer::Cells;
  using Filter = Layer::Filter;
  using Gradient = Layer::Gradient;
  using GradientPatch = Layer::GradientPatch;
  using Input = Layer::Input;
  using InputPatch = Layer::InputPatch;
  using Update = Layer::Update;

  static constexpr int ITEMS = Filter::width * InputPatch::groups;
  static constexpr int TAPS = Filter::height * Filter::width;
  static constexpr int GROUP_TILES = divide_up(Input::groups, InputPatch::groups);
  static constexpr int STORED_GROUPS = Update::here ? InputPatch::groups : Input::groups;
  static constexpr int STEPS = divide_up(Cells::count, 16) * Cells::width;

  const unsigned block = blockIdx.x - Layer::first_block;
  const unsigned worker = block % Cells::workers;
  const unsigned group = block / Cells::workers % GROUP_TILES * InputPatch::groups;
  const unsigned filters = block / Cells::workers / GROUP_TILES * GradientPatch::groups;
  const bool sums_biases = Filter::biased && group == 0;

  __device__ static Vector* inputs_at(int stage) { return shared_memory + stage * Layer::stage; }
  __device__ static Vector* gradients_at(int stage) {
    return inputs_at(stage) + Layer::gradients_start;
  }

  struct Loaders {
    PatchLoader<Cells, Input, InputPatch, typename Layer::InputBox> inputs;
    PatchLoader<Cells, Gradient, GradientPatch, typename Layer::GradientBox> gradients;
  };

  __device__ static Loaders loaders(const Buffers& buffers) {
    return {{buffers.input, nullptr}, {buffers.output_gradient, buffers.places}};
  }

  __device__ void aim(Loaders& loaders, int tile) const {
    loaders.inputs.aim(tile, group);
    loaders.gradients.aim(tile, filters);
  }

  __device__ static unsigned item_column(unsigned item) {
    return Filter::width == 1 ? 0 : item / InputPatch::groups;
  }
  __device__ static unsigned item_group(unsigned item) {
    return item - item_column(item) * InputPatch::groups;
  }

  // Where an item's pixels lie from a cell's, for one column of the cell. Items past the last
  // read the last.
  __device__ static int item_offset(unsigned item, unsigned column) {
    item = min(item, ITEMS - 1u);
    return column_offset<InputPatch>(column + item_column(item), item_group(item));
  }

  // The filter row by which an input row meets a row of the cell, or the other way round.
  __device__ static int other_row(int input_row, int row) {
    return InputPatch::skipped_rows + input_row - row;
  }

  __device__ static float* staged_gradient() {
    return reinterpret_cast<float*>(shared_memory + Update::start);
  }

  // The number of its first matrix among the layer's.
  __device__ int first_of_slice() const { return filters * TAPS * Input::groups + group; }

  // A partial gradient is laid out as the layer's parameters: as in weights.cuh, then the biases.
  // A staged one is like that of a layer as large as the slice. Groups of filters are counted
  // within the block.
  //
  // A small layer's stores are much of its time, so their addresses are a few of these matrices
  // plus constant distances.
  __device__ float* first_matrix(float* partials, int filter_group, unsigned item) const {
    const int own = (filter_group * TAPS + item_column(item)) * STORED_GROUPS + item_group(item);
    if constexpr (Update::here) return staged_gradient() + 64 * own;
    return partials + 1ull * worker * Layer::partial_size + 64 * (first_of_slice() + own);
  }

  __device__ static int distance(int filter_groups, int filter_rows) {
    return 64 * (filter_groups * TAPS + filter_rows * Filter::width) * STORED_GROUPS;
  }

  __device__ float* biases(float* partials, int filter_group) const {
    return partials + (worker + 1ull) * Layer::partial_size - 8 * Gradient::groups +
           8 * (filters + filter_group);
  }

  __device__ bool has_filters(int filter_group) const {
    return Gradient::groups % GradientPatch::groups == 0 ||
           filters + filter_group < Gradient::groups;
  }

  __device__ bool has_item(unsigned item) const {
    const bool present =
        Input::groups % InputPatch::groups == 0 || group + item_group(item) < Input::groups;
    return present && item < ITEMS;
  }
};

// Adds up 16 cells for each of 16 filters, into values 0 and 2 of every fourth lane.
__device__ inline void add_to_biases(Sums& biases, const HalfPair (&gradients)[4]) {
  const HalfPair ones[2] = {0x3c003c00u, 0x3c003c00u};
  multiply_add(biases, gradients, ones);
}
