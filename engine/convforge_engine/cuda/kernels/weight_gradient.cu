// The gradient of a layer's weights and biases, summed over the batch.
//
// Block (x, y) sums tiles x, x + Cells::workers, and so on (patch.cuh) into partial gradient x,
// which update.cu adds to the others in a fixed order. Its y picks GradientPatch::groups of
// filters and InputPatch::groups of input channels, with every tap.
//
// The depth of the products is cells, 16 at a time. A warp owns Warp::filter_tiles x 16 filters
// and Warp::items items, each a filter column and a group, with all the filter's rows: so one
// load of an input row serves them all.
#include <ordering.cuh>
#include <patch.cuh>
#include <team.cuh>

constexpr int ITEMS = Filter::width * InputPatch::groups;
constexpr int GROUP_TILES = divide_up(Input::groups, InputPatch::groups);
constexpr int ROUNDS = divide_up(Cells::tiles, Cells::workers);
constexpr int STEPS = divide_up(TILE_CELLS, 16) * Cells::width;
constexpr int STAGE = InputPatch::vectors + GradientPatch::vectors;
static_assert(Block::threads == 32 * Warps::filter * Warps::item * Warps::depth);
static_assert(GradientPatch::groups == 2 * Warps::filter * Warp::filter_tiles);
static_assert(Warps::item * Warp::items >= ITEMS);

// A unit is one tap of one group, for all the warp's filters. The last unit holds the biases.
constexpr int BIAS_UNIT = Warp::items * Filter::height;
using Unit = Sums[Warp::filter_tiles];

struct WarpRole {
  int lane = thread_index() % 32;
  int rank = thread_index() / 32 % Warps::depth;
  int first_item = thread_index() / 32 / Warps::depth % Warps::item * Warp::items;
  int first_filter = thread_index() / 32 / Warps::depth / Warps::item * 16 * Warp::filter_tiles;
  int block_group = blockIdx.y % GROUP_TILES * InputPatch::groups;
  int block_filter = blockIdx.y / GROUP_TILES * GradientPatch::groups * 8;
  bool sums_biases = first_item == 0 && block_group == 0;
};

// 16 filters' gradients in 16 cells, with zeros for cells past the tile's last.
__device__ inline void load_gradients(HalfPair (&to)[4], const Vector* row, int first_cell) {
  load_matrices<true>(to, row);
  if constexpr (TILE_CELLS % 16 != 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int left = TILE_CELLS - (first_cell + i / 2 * 8 + thread_index() % 4 * 2);
      to[i] &= left > 1 ? 0xffffffffu : left == 1 ? 0xffffu : 0u;
    }
  }
}

// Adds the products for one column of pixels in each of 16 cells.
__device__ inline void multiply_column(Unit (&sums)[BIAS_UNIT + 1], WarpRole role,
                                       const Vector* stage, int first_cell, int column) {
  const Vector* gradient_column =
      stage + InputPatch::vectors +
      cell_offset<GradientPatch>(first_cell + role.lane / 16 * 8 + role.lane % 8) +
      column_offset<GradientPatch>(column, role.first_filter / 8 + role.lane / 8 % 2);
  HalfPair gradients[Cells::height][Warp::filter_tiles][4];
#pragma unroll
  for (int i = 0; i < Cells::height * Warp::filter_tiles; ++i) {
    const int row = i / Warp::filter_tiles;
    const int tile = i % Warp::filter_tiles;
    const int offset = row_offset<GradientPatch>(row) + column_offset<GradientPatch>(0, 2 * tile);
    load_gradients(gradients[row][tile], gradient_column + offset, first_cell);
  }

  const Vector* cell = stage + cell_offset<InputPatch>(first_cell + role.lane % 16);
#pragma unroll
  for (int i = 0; i < InputPatch::cell_rows * Warp::items; ++i) {
    const int row = i / Warp::items;
    const int own_item = i % Warp::items;
    const unsigned item = min(role.first_item + own_item, ITEMS - 1);
    HalfPair inputs[2];
    load_matrices<true>(inputs, cell + row_offset<InputPatch>(row) +
                                    column_offset<InputPatch>(column + item / InputPatch::groups,
                                                              item % InputPatch::groups));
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

  if (role.sums_biases) {
    const HalfPair ones[2] = {0x3c003c00u, 0x3c003c00u};
#pragma unroll
    for (int i = 0; i < Cells::height * Warp::filter_tiles; ++i) {
      const int tile = i % Warp::filter_tiles;
      multiply_add(sums[BIAS_UNIT][tile], gradients[i / Warp::filter_tiles][tile], ones);
    }
  }
}

// A partial gradient is laid out as the layer's parameters: [filter][tap][channel], then biases.
__device__ inline void store_unit(float* partial, WarpRole role, unsigned unit, const Unit& sums) {
  constexpr int FAN_IN = Filter::height * Filter::width * Input::groups * 8;
  constexpr int FILTERS = Gradient::groups * 8;
  const unsigned item = role.first_item + unit / Filter::height;
  const int tap = unit % Filter::height * Filter::width + item / InputPatch::groups;
  const int group = role.block_group + item % InputPatch::groups;
#pragma unroll
  for (int i = 0; i < 2 * Warp::filter_tiles; ++i) {
    const int filter = role.block_filter + role.first_filter + 8 * i + role.lane / 4;
    const float* pair = &sums[i / 2].values[i % 2 * 2];
    if (filter >= FILTERS) break;
    if (unit == BIAS_UNIT) {
      if (role.sums_biases && role.lane % 4 == 0) partial[FILTERS * FAN_IN + filter] = pair[0];
    } else if (item < ITEMS && group < Input::groups) {
      const int index = filter * FAN_IN + (tap * Input::groups + group) * 8 + role.lane % 4 * 2;
      *reinterpret_cast<float2*>(partial + index) = {pair[0], pair[1]};
    }
  }
}

extern "C" __global__ void __launch_bounds__(Block::threads)
    weight_gradient(const Vector* input, const Vector* output_gradient, const Places* places,
                    float* partials) {
  const WarpRole role;
  PatchLoader<Input, InputPatch> inputs(input, nullptr);
  PatchLoader<Gradient, GradientPatch> gradients(output_gradient, places);

  // The input is from the forward pass, so it needs no waiting for.
  inputs.fetch(shared_memory, blockIdx.x, role.block_group);
  begin_work();
  gradients.fetch(shared_memory + InputPatch::vectors, blockIdx.x, role.block_filter / 8);

  Unit sums[BIAS_UNIT + 1] = {};
#pragma unroll 1
  for (int round = 0; round < ROUNDS; ++round) {
    const int next_tile = blockIdx.x + (round + 1) * Cells::workers;
    const bool last = round == ROUNDS - 1 || next_tile >= Cells::tiles;
    Vector* stage = shared_memory + round % 2 * STAGE;
    gradients.deliver(stage + InputPatch::vectors);
    wait_for_copies();
    __syncthreads();
    if (!last) {
      Vector* other = shared_memory + (1 - round % 2) * STAGE;
      inputs.fetch(other, next_tile, role.block_group);
      gradients.fetch(other + InputPatch::vectors, next_tile, role.block_filter / 8);
    }
#pragma unroll Warp::unroll
    for (int turn = 0; turn < divide_up(STEPS, Warps::depth); ++turn) {
      const unsigned step = turn * Warps::depth + role.rank;
      if (STEPS % Warps::depth != 0 && step >= STEPS) break;
      multiply_column(sums, role, stage, step / Cells::width * 16, step % Cells::width);
    }
    if (last) break;
  }
  near_end_of_work();

  float* partial = partials + 1ull * blockIdx.x * Filter::parameters;
  finish_as_team<Warps::depth>(sums, shared_memory, [&](int unit, const Unit& totals) {
    store_unit(partial, role, unit, totals);
  });
  end_work();
}
