// The convolution behind forward.cu and input_gradient.cu, which differ in how they finish.
//
// Block (x, y) makes channel tile y of tiles x, x + Cells::workers, and so on (patch.cuh). It goes
// through the input's channels in chunks of InputPatch::groups, loading the next chunk or tile
// while it multiplies. If one chunk holds them all, the weights are loaded only once.
//
// A warp owns Warp::channel_tiles x 16 channels of Warp::cell_tiles x 8 cells, for its share of
// the depth. Each row of input that it loads serves every filter row, and rows that are padding
// for all cells are neither stored nor multiplied.
#pragma once
#include <matrix.cuh>
#include <ordering.cuh>
#include <patch.cuh>
#include <team.cuh>

constexpr int WINDOW = Output::pool * Output::pool;
constexpr int CELL_WINDOWS = Cells::height / Output::pool;
constexpr int UNITS = Warp::channel_tiles * Warp::cell_tiles * CELL_WINDOWS;
constexpr int TILE_CHANNELS = 16 * Warp::channel_tiles * Warps::channel;
constexpr int CHUNKS = divide_up(Input::groups, InputPatch::groups);
constexpr int ROUNDS = divide_up(Cells::tiles, Cells::workers);
static_assert(Cells::width == Output::pool && Cells::height % Output::pool == 0);
static_assert(Block::threads == 32 * Warps::channel * Warps::cell * Warps::depth);
static_assert(Warps::cell * Warp::cell_tiles * 8 >= TILE_CELLS);

// The depth is a list of items, each a filter column and a group, taken SPAN at a time.
constexpr int ITEMS = Filter::width * InputPatch::groups;
constexpr int SPAN = ITEMS % 2 == 0 ? 2 : 1;

// What a warp finishes at once: one pooling window of 16 channels in each of 8 cells.
using Window = Sums[WINDOW];

struct WarpRole {
  int lane = thread_index() % 32;
  int rank = thread_index() / 32 % Warps::depth;
  int first_cell = thread_index() / 32 / Warps::depth % Warps::cell * 8 * Warp::cell_tiles;
  int first_channel = thread_index() / 32 / Warps::depth / Warps::cell * 16 * Warp::channel_tiles;
};

// Going backward, the filter is turned half a circle and its two kinds of channel change roles.
__device__ inline void load_filter(HalfPair (&to)[2 * SPAN], const Vector* weights, int lane,
                                   int channel, int filter_row, int first_item) {
  const unsigned item = first_item + lane / 16 % SPAN;
  if constexpr (Filter::backward) {
    const int tap = Weights::taps - 1 - filter_row * Filter::width - item / InputPatch::groups;
    const int row = item % InputPatch::groups * 8 + lane % 8;
    const int group = channel / 8 + lane / 8 % 2;
    load_matrices<true>(to, weights + row * Staged::row_stride + tap * Staged::groups + group);
  } else {
    const int row = channel + lane % 16;
    load_matrices<false>(to, weights + row * Staged::row_stride + filter_row * ITEMS + item);
  }
}

// Adds one column of cells' pixels, times one column of the filter, to the windows they feed.
__device__ inline void multiply_column(
    Window (&sums)[UNITS], int cell_tile, int column, const Vector* pixels,
    const HalfPair (&filter)[Filter::height][Warp::channel_tiles][2 * SPAN]) {
#pragma unroll
  for (int row = 0; row < InputPatch::cell_rows; ++row) {
    HalfPair inputs[SPAN];
    load_matrices<false>(inputs, pixels + row_offset<InputPatch>(row));
#pragma unroll
    for (int filter_row = 0; filter_row < Filter::height; ++filter_row) {
      const int out_row = InputPatch::skipped_rows + row - filter_row;
      if (out_row < 0 || out_row >= Cells::height) continue;
#pragma unroll
      for (int tile = 0; tile < Warp::channel_tiles; ++tile) {
        const int cells = tile * Warp::cell_tiles + cell_tile;
        Window& window = sums[cells * CELL_WINDOWS + out_row / Output::pool];
        multiply_add(window[out_row % Output::pool * Output::pool + column],
                     filter[filter_row][tile], inputs);
      }
    }
  }
}

__device__ inline void multiply_chunk(Window (&sums)[UNITS], WarpRole role, const Vector* patch,
                                      const Vector* weights) {
#pragma unroll Warp::unroll
  for (int turn = 0; turn < divide_up(ITEMS / SPAN, Warps::depth); ++turn) {
    const int first_item = (turn * Warps::depth + role.rank) * SPAN;
    if (ITEMS / SPAN % Warps::depth != 0 && first_item >= ITEMS) break;
    HalfPair filter[Filter::height][Warp::channel_tiles][2 * SPAN];
#pragma unroll
    for (int i = 0; i < Filter::height * Warp::channel_tiles; ++i) {
      const int row = i / Warp::channel_tiles;
      const int tile = i % Warp::channel_tiles;
      load_filter(filter[row][tile], weights, role.lane, role.first_channel + 16 * tile, row,
                  first_item);
    }
    const unsigned item = first_item + role.lane / 8 % SPAN;
#pragma unroll
    for (int i = 0; i < Warp::cell_tiles * Cells::width; ++i) {
      const int tile = i / Cells::width;
      const int column = i % Cells::width;
      const int offset =
          cell_offset<InputPatch>(role.first_cell + 8 * tile + role.lane % 8) +
          column_offset<InputPatch>(column + item / InputPatch::groups, item % InputPatch::groups);
      multiply_column(sums, tile, column, patch + offset, filter);
    }
  }
}

// Where a lane's results go, once each half of a tile of Sums has been transposed: the lane then
// has two channels of one pixel, for two groups.
struct Destination {
  Pixel pixel;
  int first_group;
  bool in_tile;

  __device__ bool holds(int half) const {
    return in_tile && map_holds<Output>(pixel, first_group + half);
  }
  __device__ int pair_index(int half) const {
    return 4 * map_index<Output>(pixel, first_group + half) + thread_index() % 4;
  }
};

__device__ inline Destination destination(WarpRole role, int tile, unsigned unit) {
  const int cell = role.first_cell + unit / CELL_WINDOWS % Warp::cell_tiles * 8 + role.lane / 4;
  const int channel = role.first_channel + unit / (CELL_WINDOWS * Warp::cell_tiles) * 16;
  const Pixel corner = tile_corner(tile);
  const Pixel position = cell_position(cell);
  const int row = corner.row / Output::pool + position.row * CELL_WINDOWS + unit % CELL_WINDOWS;
  return {{corner.image + position.image, row, corner.column / Output::pool + position.column},
          static_cast<int>(blockIdx.y * TILE_CHANNELS + channel) / 8,
          cell < TILE_CELLS};
}

// `biases` and `places` are for the forward and the backward direction alone.
template <class Finish>
__device__ inline void convolve(const Vector* input, const Places* places, const Vector* weights,
                                const float* biases, Finish finish) {
  const WarpRole role;
  PatchLoader<Input, InputPatch> loader(input, places);
  const auto patch_at = [](int stage) { return shared_memory + stage * InputPatch::vectors; };
  const auto weights_at = [](int stage) {
    return shared_memory + Staged::start + (CHUNKS > 1 ? stage : 0) * Staged::vectors;
  };
  const auto fetch_weights = [&](int chunk, int stage) {
    const int inward = chunk * InputPatch::groups * 8;
    const int outward = blockIdx.y * TILE_CHANNELS;
    start_matrix_copy<Weights, Staged>(weights_at(stage), weights,
                                       Filter::backward ? inward : outward,
                                       (Filter::backward ? outward : inward) / 8);
  };

  if constexpr (!Order::weights_ready) begin_work();
  fetch_weights(0, 0);
  float initial[2 * Warp::channel_tiles] = {};
#pragma unroll
  for (int i = 0; i < 2 * Warp::channel_tiles; ++i) {
    const int channel = blockIdx.y * TILE_CHANNELS + role.first_channel + 8 * i + role.lane / 4;
    if (!Filter::backward && role.rank == 0 && channel < 8 * Output::groups) {
      initial[i] = load_fresh(biases + channel);
    }
  }
  if constexpr (Order::weights_ready) begin_work();
  loader.fetch(patch_at(0), blockIdx.x, 0);

#pragma unroll 1
  for (int round = 0; round < ROUNDS; ++round) {
    const int tile = blockIdx.x + round * Cells::workers;
    const bool last = round == ROUNDS - 1 || tile + Cells::workers >= Cells::tiles;
    Window sums[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS * WINDOW; ++i) {
      const float* pair = &initial[i / (WINDOW * CELL_WINDOWS * Warp::cell_tiles) * 2];
      sums[i / WINDOW][i % WINDOW] = {pair[0], pair[0], pair[1], pair[1]};
    }
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int stage = (round * CHUNKS + chunk) % 2;
      loader.deliver(patch_at(stage));
      wait_for_copies();
      __syncthreads();
      if (chunk + 1 < CHUNKS || !last) {
        const int next = (chunk + 1) % CHUNKS;
        if constexpr (CHUNKS > 1) fetch_weights(next, 1 - stage);
        loader.fetch(patch_at(1 - stage), next == 0 ? tile + Cells::workers : tile,
                     next * InputPatch::groups);
      }
      multiply_chunk(sums, role, patch_at(stage), weights_at(stage));
    }
    if (last) near_end_of_work();
    finish_as_team<Warps::depth>(
        sums, shared_memory + Staged::scratch_start,
        [&](int unit, const Window& window) { finish(window, destination(role, tile, unit)); });
    if (last) break;
  }
  end_work();
}
