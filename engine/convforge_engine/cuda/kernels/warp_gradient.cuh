// The main loop of weight_gradients.cu for any GPU. Every warp loads, and multiplies by itself,
// with filters as the rows of its products. Warps left over only help to load.
#pragma once
#include <gradient.cuh>
#include <slice_update.cuh>
#include <team.cuh>

template <class Layer>
class WeightGradient {
  using Own = GradientBlock<Layer>;
  using Cells = Layer::Cells;
  using Filter = Layer::Filter;
  using GradientPatch = Layer::GradientPatch;
  using InputPatch = Layer::InputPatch;
  using Warp = Layer::Warp;
  using Warps = Layer::Warps;

  static constexpr int WARPS = Warps::filter * Warps::item * Warps::depth;
  static constexpr int ROUNDS = divide_up(Cells::tiles, Cells::workers);
  static_assert(Block::threads >= 32 * WARPS && Warps::item * Warp::items >= Own::ITEMS);
  static_assert(GradientPatch::groups == 2 * Warps::filter * Warp::filter_tiles);

  // A unit is one tap of one group, for all the warp's filters. The last unit holds the biases.
  static constexpr int BIAS_UNIT = Warp::items * Filter::height;
  using Unit = Sums[Warp::filter_tiles];

  const Own block{};
  const unsigned lane = thread_index() % 32;
  const unsigned warp = thread_index() / 32;
  const unsigned rank = warp % Warps::depth;
  const unsigned first_item = warp / Warps::depth % Warps::item * Warp::items;
  const unsigned first_filters = warp / Warps::depth / Warps::item * 2 * Warp::filter_tiles;
  const bool sums_biases = first_item == 0 && block.sums_biases;
  Unit sums[BIAS_UNIT + 1] = {};

 public:
  __device__ void run(const Buffers& buffers, const Rule& rule) {
    auto loaders = Own::loaders(buffers);
    block.aim(loaders, block.worker);
    forget_cached_memory();
    loaders.inputs.fetch(Own::inputs_at(0));  // from the forward pass, so it needs no waiting for
    wait_for_earlier_kernels();
    loaders.gradients.fetch(Own::gradients_at(0));

#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      const int next_tile = block.worker + (round + 1) * Cells::workers;
      const bool last = round == ROUNDS - 1 || next_tile >= Cells::tiles;
      const int stage = round % 2;
      loaders.gradients.deliver(Own::gradients_at(stage));
      wait_for_copies();
      __syncthreads();
      if (!last) {
        block.aim(loaders, next_tile);
        loaders.inputs.fetch(Own::inputs_at(1 - stage));
        loaders.gradients.fetch(Own::gradients_at(1 - stage));
      }
      if (warp < WARPS) multiply_stage(stage);
      if (last) break;
    }
    let_next_kernel_start();  // any sooner, and its blocks would crowd the idle multiprocessors

    if constexpr (Layer::Update::here) __syncthreads();  // its gradient replaces the patches
    finish_as_team<Warps::depth, WARPS>(sums, shared_memory, [&](int turn, const Unit& totals) {
      store_unit(buffers.partials, turn * Warps::depth + rank, totals);
    });
    if constexpr (Layer::Update::here) {
      __syncthreads();
      SliceUpdate<Layer, Block::threads>{block}.run(buffers.trained, rule, thread_index());
    }
  }

 private:
  __device__ void multiply_stage(int stage) {
#pragma unroll Warp::unroll
    for (int turn = 0; turn < divide_up(Own::STEPS, Warps::depth); ++turn) {
      const unsigned step = turn * Warps::depth + rank;
      if (Own::STEPS % Warps::depth != 0 && step >= Own::STEPS) break;
      const unsigned first_cell = step / Cells::width * 16;
      Column gradients;
      load_gradients(gradients, Own::gradients_at(stage), first_cell, step % Cells::width);
      multiply_inputs(gradients, Own::inputs_at(stage), first_cell, step % Cells::width);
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
      const int offset = Own::item_offset(first_item + own_item, column);
      HalfPair inputs[2];
      load_matrices<true>(inputs, cell + offset + row_offset<InputPatch>(row));
#pragma unroll
      for (int j = 0; j < Filter::height * Warp::filter_tiles; ++j) {
        const int filter_row = j / Warp::filter_tiles;
        const int tile = j % Warp::filter_tiles;
        const int out_row = Own::other_row(row, filter_row);
        if (out_row < 0 || out_row >= Cells::height) continue;
        multiply_add(sums[own_item * Filter::height + filter_row][tile], gradients[out_row][tile],
                     inputs);
      }
    }
  }

  __device__ void add_biases(const Column& gradients) {
#pragma unroll
    for (int i = 0; i < Cells::height * Warp::filter_tiles; ++i) {
      const int tile = i % Warp::filter_tiles;
      add_to_biases(sums[BIAS_UNIT][tile], gradients[i / Warp::filter_tiles][tile]);
    }
  }

  __device__ void store_unit(float* partials, unsigned unit, const Unit& totals) const {
    const unsigned item = first_item + unit / Filter::height;
    float* matrices = block.first_matrix(partials, first_filters, item) + 2 * lane +
                      Own::distance(0, unit % Filter::height);
    float* biases = block.biases(partials, first_filters) + lane / 4;
    const bool has_item = block.has_item(item);
#pragma unroll
    for (int i = 0; i < 2 * Warp::filter_tiles; ++i) {
      const float* pair = &totals[i / 2].values[i % 2 * 2];
      const bool live = block.has_filters(first_filters + i);
      if (unit == BIAS_UNIT) {
        if (live && sums_biases && lane % 4 == 0) biases[8 * i] = pair[0];
      } else if (live && has_item) {
        *reinterpret_cast<float2*>(matrices + Own::distance(i, 0)) = {pair[0], pair[1]};
      }
    }
  }
};
