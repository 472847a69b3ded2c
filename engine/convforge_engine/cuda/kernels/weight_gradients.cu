// The gradients of several layers' weights and biases, summed over the batch. Each Layer has its
// own range of blocks and its own tiling.
//
// Block (worker, slice) of a layer sums tiles worker, worker + Cells::workers, and so on
// (patch.cuh) into one partial gradient, which update.cu adds to the others in a fixed order. A
// slice is GradientPatch::groups of filters and InputPatch::groups of channels, with every tap.
//
// The depth of the products is cells, 16 at a time. A warp owns Warp::filter_tiles x 16 filters
// and Warp::items items, each a filter column and a group, with all the filter's rows: so one
// load of an input row serves them all. Warps left over only help to load.
#include <patch.cuh>
#include <team.cuh>

struct Buffers {
  const Vector* input;
  const Vector* output_gradient;
  const Places* places;
  float* partials;
};

template <class Layer>
class WeightGradient {
  using Cells = Layer::Cells;
  using Filter = Layer::Filter;
  using Gradient = Layer::Gradient;
  using GradientPatch = Layer::GradientPatch;
  using Input = Layer::Input;
  using InputPatch = Layer::InputPatch;
  using Warp = Layer::Warp;
  using Warps = Layer::Warps;

  static constexpr int WARPS = Warps::filter * Warps::item * Warps::depth;
  static constexpr int ITEMS = Filter::width * InputPatch::groups;
  static constexpr int GROUP_TILES = divide_up(Input::groups, InputPatch::groups);
  static constexpr int ROUNDS = divide_up(Cells::tiles, Cells::workers);
  static constexpr int STEPS = divide_up(Cells::count, 16) * Cells::width;
  static constexpr int STAGE = InputPatch::vectors + GradientPatch::vectors;
  static_assert(Block::threads >= 32 * WARPS && Warps::item * Warp::items >= ITEMS);
  static_assert(GradientPatch::groups == 2 * Warps::filter * Warp::filter_tiles);

  // A unit is one tap of one group, for all the warp's filters. The last unit holds the biases.
  static constexpr int BIAS_UNIT = Warp::items * Filter::height;
  using Unit = Sums[Warp::filter_tiles];

  const unsigned block = blockIdx.x - Layer::first_block;
  const unsigned worker = block % Cells::workers;
  const unsigned block_group = block / Cells::workers % GROUP_TILES * InputPatch::groups;
  const unsigned block_filters = block / Cells::workers / GROUP_TILES * GradientPatch::groups;
  const unsigned lane = thread_index() % 32;
  const unsigned warp = thread_index() / 32;
  const unsigned rank = warp % Warps::depth;
  const unsigned first_item = warp / Warps::depth % Warps::item * Warp::items;
  const unsigned first_filters = warp / Warps::depth / Warps::item * 2 * Warp::filter_tiles;
  const bool sums_biases = first_item == 0 && block_group == 0;
  Unit sums[BIAS_UNIT + 1] = {};

 public:
  __device__ void run(const Buffers& buffers) {
    PatchLoader<Cells, Input, InputPatch, typename Layer::InputBox> inputs(buffers.input, nullptr);
    PatchLoader<Cells, Gradient, GradientPatch, typename Layer::GradientBox> gradients(
        buffers.output_gradient, buffers.places);
    const auto aim = [&](int tile) {
      inputs.aim(tile, block_group);
      gradients.aim(tile, block_filters);
    };
    aim(worker);
    forget_cached_memory();
    inputs.fetch(shared_memory);  // from the forward pass, so it needs no waiting for
    wait_for_earlier_kernels();
    gradients.fetch(shared_memory + InputPatch::vectors);

#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      const int next_tile = worker + (round + 1) * Cells::workers;
      const bool last = round == ROUNDS - 1 || next_tile >= Cells::tiles;
      Vector* stage = shared_memory + round % 2 * STAGE;
      gradients.deliver(stage + InputPatch::vectors);
      wait_for_copies();
      __syncthreads();
      if (!last) {
        Vector* other = shared_memory + (1 - round % 2) * STAGE;
        aim(next_tile);
        inputs.fetch(other);
        gradients.fetch(other + InputPatch::vectors);
      }
      if (warp < WARPS) multiply_stage(stage);
      if (last) break;
    }
    let_next_kernel_start();  // any sooner, and its blocks would crowd the idle multiprocessors

    float* partial = buffers.partials + 1ull * worker * Filter::parameters;
    finish_as_team<Warps::depth, WARPS>(sums, shared_memory, [&](int turn, const Unit& totals) {
      store_unit(partial, turn * Warps::depth + rank, totals);
    });
  }

 private:
  __device__ void multiply_stage(const Vector* stage) {
#pragma unroll Warp::unroll
    for (int turn = 0; turn < divide_up(STEPS, Warps::depth); ++turn) {
      const unsigned step = turn * Warps::depth + rank;
      if (STEPS % Warps::depth != 0 && step >= STEPS) break;
      const unsigned first_cell = step / Cells::width * 16;
      Column gradients;
      load_gradients(gradients, stage + InputPatch::vectors, first_cell, step % Cells::width);
      multiply_inputs(gradients, stage, first_cell, step % Cells::width);
      if (sums_biases) add_biases(gradients);
    }
  }

  // The warp's filters' gradients, for one column of pixels in each of 16 cells.
  using Column = HalfPair[Cells::height][Warp::filter_tiles][4];

  // Cells past the tile's last get zeros.
  __device__ void load_gradients(Column& to, const Vector* patch, unsigned first_cell,
                                 unsigned column) const {
    const Vector* own = patch +
                        cell_offset<Cells, GradientPatch>(first_cell + lane / 16 * 8 + lane % 8) +
                        column_offset<GradientPatch>(column, first_filters + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < Cells::height * Warp::filter_tiles; ++i) {
      const int row = i / Warp::filter_tiles;
      const int tile = i % Warp::filter_tiles;
      const int offset = row_offset<GradientPatch>(row) + column_offset<GradientPatch>(0, 2 * tile);
      load_matrices<true>(to[row][tile], own + offset);
#pragma unroll
      for (int matrix = 0; Cells::count % 16 != 0 && matrix < 4; ++matrix) {
        const int left = Cells::count - (first_cell + matrix / 2 * 8 + lane % 4 * 2);
        to[row][tile][matrix] &= left > 1 ? 0xffffffffu : left == 1 ? 0xffffu : 0u;
      }
    }
  }

  __device__ void multiply_inputs(const Column& gradients, const Vector* patch, unsigned first_cell,
                                  unsigned column) {
    const Vector* cell = patch + cell_offset<Cells, InputPatch>(first_cell + lane % 16);
#pragma unroll
    for (int i = 0; i < InputPatch::cell_rows * Warp::items; ++i) {
      const int row = i / Warp::items;
      const int own_item = i % Warp::items;
      const unsigned item = min(first_item + own_item, ITEMS - 1u);
      const int offset =
          column_offset<InputPatch>(column + item / InputPatch::groups, item % InputPatch::groups);
      HalfPair inputs[2];
      load_matrices<true>(inputs, cell + offset + row_offset<InputPatch>(row));
#pragma unroll
      for (int j = 0; j < Filter::height * Warp::filter_tiles; ++j) {
        const int filter_row = j / Warp::filter_tiles;
        const int tile = j % Warp::filter_tiles;
        const int out_row = InputPatch::skipped_rows + row - filter_row;
        if (out_row < 0 || out_row >= Cells::height) continue;
        multiply_add(sums[own_item * Filter::height + filter_row][tile], gradients[out_row][tile],
                     inputs);
      }
    }
  }

  __device__ void add_biases(const Column& gradients) {
    const HalfPair ones[2] = {0x3c003c00u, 0x3c003c00u};
#pragma unroll
    for (int i = 0; i < Cells::height * Warp::filter_tiles; ++i) {
      const int tile = i % Warp::filter_tiles;
      multiply_add(sums[BIAS_UNIT][tile], gradients[i / Warp::filter_tiles][tile], ones);
    }
  }

  // A partial gradient is laid out as the layer's parameters: as in weights.cuh, then the biases.
  __device__ void store_unit(float* partial, unsigned unit, const Unit& totals) const {
    constexpr int TAPS = Filter::height * Filter::width;
    const unsigned item = first_item + unit / Filter::height;
    const int group = block_group + item % InputPatch::groups;
    const int filters = block_filters + first_filters;
    const int first_matrix = (filters * TAPS + item / InputPatch::groups) * Input::groups + group;
    float2* weights = reinterpret_cast<float2*>(partial) + 32 * first_matrix + lane;
    float* biases = partial + 64 * Gradient::groups * TAPS * Input::groups + 8 * filters + lane / 4;
#pragma unroll
    for (int i = 0; i < 2 * Warp::filter_tiles; ++i) {
      const float* pair = &totals[i / 2].values[i % 2 * 2];
      const bool live =
          Gradient::groups % GradientPatch::groups == 0 || filters + i < Gradient::groups;
      const int tap = i * TAPS + unit % Filter::height * Filter::width;
      if (unit == BIAS_UNIT) {
        if (live && sums_biases && lane % 4 == 0) biases[8 * i] = pair[0];
      } else if (live && item < ITEMS && group < Input::groups) {
        weights[32 * tap * Input::groups] = {pair[0], pair[1]};
      }
    }
  }
};

struct Arguments {
  Buffers layers[LAYER_COUNT];
};

template <int INDEX = LAYER_COUNT - 1>
__device__ inline void run_own_layer(const Arguments& arguments) {
  if (static_cast<int>(blockIdx.x) >= Layer<INDEX>::first_block) {
    WeightGradient<Layer<INDEX>>().run(arguments.layers[INDEX]);
  } else if constexpr (INDEX > 0) {
    run_own_layer<INDEX - 1>(arguments);
  }
}

extern "C" __global__ void __launch_bounds__(Block::threads, 1)
    weight_gradients(const Arguments arguments) {
  run_own_layer(arguments);
}
