// The convolution behind forward.cu and input_gradient.cu, which differ in how they finish.
//
// Block (worker, slice) makes one tile of channels for tiles worker, worker + Cells::workers, and
// so on (patch.cuh). It goes through the input's channels in chunks of InputPatch::groups, loading
// the next chunk or tile while it multiplies. If one chunk holds them all, the weights are loaded
// only once. Where there are too few outputs to fill the GPU, a team of Depth::blocks shares out
// the chunks.
//
// A warp owns Warp::channel_tiles x 16 channels of Warp::cell_tiles x 8 cells, for its share of
// the depth. Each row of input that it loads serves every filter row, and rows that are padding
// for all cells are neither stored nor multiplied.
#pragma once
#include <ordering.cuh>
#include <patch.cuh>
#include <team.cuh>
#include <weights.cuh>

constexpr int WINDOW = Output::pool * Output::pool;
constexpr int CELL_WINDOWS = Cells::height / Output::pool;
constexpr int UNITS = Warp::channel_tiles * Warp::cell_tiles * CELL_WINDOWS;
constexpr int TILE_CHANNELS = 16 * Warp::channel_tiles * Warps::channel;
constexpr int CHANNEL_TILES = divide_up(8 * Output::groups, TILE_CHANNELS);
constexpr int CHUNKS = Depth::chunks;
constexpr int TURNS = divide_up(UNITS, Warps::depth);
constexpr int ROUNDS = divide_up(Cells::tiles, Cells::workers);
static_assert(Cells::width == Output::pool && Cells::height % Output::pool == 0);
static_assert(Block::threads == 32 * Warps::channel * Warps::cell * Warps::depth);
static_assert(Warps::cell * Warp::cell_tiles * 8 >= Cells::count);

// The depth is a list of items, each a filter column and a group, taken SPAN at a time.
constexpr int ITEMS = Filter::width * InputPatch::groups;
constexpr int SPAN = ITEMS % 2 == 0 ? 2 : 1;

// What a warp finishes at once: one pooling window of 16 channels in each of 8 cells.
using Window = Sums[WINDOW];

struct WarpRole {
  unsigned lane = thread_index() % 32;
  unsigned rank = thread_index() / 32 % Warps::depth;
  unsigned team = thread_index() / 32 / Warps::depth;
  unsigned first_cell = team % Warps::cell * 8 * Warp::cell_tiles;
  unsigned first_group = team / Warps::cell * 2 * Warp::channel_tiles;  // within the block
  unsigned worker = blockIdx.x % Cells::workers;
  unsigned slice = blockIdx.x / Cells::workers;
  unsigned block_rank = Depth::blocks > 1 ? slice / CHANNEL_TILES : 0;
  unsigned channel_tile = slice - block_rank * CHANNEL_TILES;
  unsigned block_group = channel_tile * (TILE_CHANNELS / 8);
};

// The row that a lane points at for the filter's first row and the warp's first channels.
// Going backward, the filter is turned half a circle and its two kinds of channel change roles.
__device__ inline int filter_offset(WarpRole role, unsigned first_item) {
  const unsigned item = first_item + role.lane / 16 % SPAN;
  const int column = item / InputPatch::groups;
  const int inward = item % InputPatch::groups;
  const int outward = role.first_group + role.lane / 8 % 2;
  return role.lane % 8 + (Filter::backward
                              ? staged_matrix(inward, WeightBox::size_b - 1 - column, outward)
                              : staged_matrix(outward, 0, item));
}

__device__ inline int filter_step(int row, int channel_tile) {
  return Filter::backward ? staged_matrix(0, -row * Filter::width, 2 * channel_tile)
                          : staged_matrix(2 * channel_tile, row * Filter::width, 0);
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

__device__ inline void multiply_chunk(Window (&sums)[UNITS], WarpRole role,
                                      const int (&cell_offsets)[Warp::cell_tiles],
                                      const Vector* patch, const Vector* weights) {
#pragma unroll Warp::unroll
  for (int turn = 0; turn < divide_up(ITEMS / SPAN, Warps::depth); ++turn) {
    const unsigned first_item = (turn * Warps::depth + role.rank) * SPAN;
    if (ITEMS / SPAN % Warps::depth != 0 && first_item >= ITEMS) break;
    const Vector* own_weights = weights + filter_offset(role, first_item);
    HalfPair filter[Filter::height][Warp::channel_tiles][2 * SPAN];
#pragma unroll
    for (int i = 0; i < Filter::height * Warp::channel_tiles; ++i) {
      const int row = i / Warp::channel_tiles;
      const int tile = i % Warp::channel_tiles;
      load_matrices<Filter::backward>(filter[row][tile], own_weights + filter_step(row, tile));
    }
    const unsigned item = first_item + role.lane / 8 % SPAN;
    const unsigned filter_column = Filter::width == 1 ? 0 : item / InputPatch::groups;
    const unsigned group = item - filter_column * InputPatch::groups;
#pragma unroll
    for (int i = 0; i < Warp::cell_tiles * Cells::width; ++i) {
      const int tile = i / Cells::width;
      const int column = i % Cells::width;
      const int offset =
          cell_offsets[tile] + column_offset<InputPatch>(column + filter_column, group);
      multiply_column(sums, tile, column, patch + offset, filter);
    }
  }
}

__device__ inline void start_from_biases(Window (&sums)[UNITS], WarpRole role) {
  const float* biases = reinterpret_cast<const float*>(shared_memory + Staged::biases_start);
#pragma unroll
  for (int i = 0; i < UNITS * WINDOW; ++i) {
    const int tile = i / (WINDOW * CELL_WINDOWS * Warp::cell_tiles);
    const float* own = biases + 8 * role.first_group + role.lane / 4 + 16 * tile;
    const bool biased = !Filter::backward && role.rank == 0;
    sums[i / WINDOW][i % WINDOW] = biased ? Sums{own[0], own[0], own[8], own[8]} : Sums{};
  }
}

// Where a lane's results go, once each half of a tile of Sums has been transposed: the lane then
// has two channels of one pixel, for each of two groups.
struct Destination {
  int image;
  int group;
  int pair;         // the index of a HalfPair in the output, for the first group
  int live_halves;  // how many of the groups exist

  __device__ bool holds(int half) const { return half < live_halves; }
  __device__ int distance(int half) const { return half * 4 * Output::height * Output::width; }
};

__device__ inline Destination destination(WarpRole role, int tile, unsigned unit) {
  const unsigned cell =
      role.first_cell + unit / CELL_WINDOWS % Warp::cell_tiles * 8 + role.lane / 4;
  const Pixel corner = tile_corner<Cells>(tile);
  const Pixel position = cell_position<Cells>(cell);
  const Pixel pixel = {corner.image + position.image,
                       corner.row / Output::pool + position.row * CELL_WINDOWS,
                       corner.column / Output::pool + position.column};
  const int group = role.block_group + role.first_group;
  const int cell_pair = 4 * map_index<Output>(pixel, group) + static_cast<int>(role.lane % 4);

  const int rows = unit % CELL_WINDOWS;
  const int groups = unit / (CELL_WINDOWS * Warp::cell_tiles) * 2;
  const bool live =
      (Cells::count % 8 == 0 || cell < Cells::count) &&
      (!Cells::overhang || map_holds<Output>({pixel.image, pixel.row + rows, pixel.column}, 0));
  const int halves = 8 * Output::groups % TILE_CHANNELS == 0 ? 2 : Output::groups - group - groups;
  return {pixel.image, group + groups, cell_pair + 4 * map_index<Output>({0, rows, 0}, groups),
          live ? halves : 0};
}

struct Operands {
  const Vector* input;
  const Places* places;  // going backward
  const Vector* weights;
  const Vector* biases;  // going forward
  Sums* parts;           // for a team of blocks
  unsigned* arrivals;
};

// Calls finish(window, destination) for each of the warp's units whose totals it ends up with.
template <class Finish>
__device__ inline void finish_tile(Window (&sums)[UNITS], WarpRole role, int tile,
                                   const Destination (&destinations)[TURNS],
                                   const Operands& operands, Finish finish) {
  Vector* scratch = shared_memory + Staged::scratch_start;
  finish_as_team<Warps::depth, Block::threads / 32>(sums, scratch, [&](int turn, Window& window) {
    if constexpr (Depth::blocks > 1) {
      const int team =
          (tile * CHANNEL_TILES + role.channel_tile) * Warps::cell * Warps::channel + role.team;
      const int unit = team * UNITS + turn * Warps::depth + role.rank;
      Sums* parts = operands.parts + unit * Depth::blocks * WINDOW * 32;
      if (!last_to_arrive<Depth::blocks>(window, role.block_rank, parts, operands.arrivals + unit))
        return;
    }
    finish(window, destinations[turn]);
  });
}

template <class Finish>
__device__ inline void convolve(const Operands& operands, Finish finish) {
  const WarpRole role;
  PatchLoader<Cells, Input, InputPatch, InputBox> loader(operands.input, operands.places);
  const auto chunk_group = [&](int chunk) {
    return (role.block_rank * CHUNKS + chunk) * InputPatch::groups;
  };
  const auto patch_at = [](int stage) { return shared_memory + stage * InputPatch::vectors; };
  const auto weights_at = [](int stage) {
    return shared_memory + Staged::weights_start + (CHUNKS > 1 ? stage : 0) * Staged::weights;
  };
  const auto fetch_weights = [&](int chunk, int stage) {
    start_weight_copy(weights_at(stage), operands.weights,
                      Filter::backward ? chunk_group(chunk) : role.block_group,
                      Filter::backward ? role.block_group : chunk_group(chunk));
  };

  int cell_offsets[Warp::cell_tiles];
#pragma unroll
  for (int tile = 0; tile < Warp::cell_tiles; ++tile) {
    cell_offsets[tile] = cell_offset<Cells, InputPatch>(role.first_cell + 8 * tile + role.lane % 8);
    compute_now(cell_offsets[tile]);
  }
  loader.aim(role.worker, chunk_group(0));
  // The first layer follows the update, so its input is ready early; the others' weights are.
  if constexpr (Order::first) {
    forget_cached_memory();
    loader.fetch(patch_at(0));
    follow_earlier_kernels();
  }
  fetch_weights(0, 0);
  if constexpr (!Filter::backward) {
    start_bias_copy(shared_memory + Staged::biases_start, operands.biases, role.block_group,
                    role.block_rank == 0);
  }
  if constexpr (!Order::first) {
    follow_earlier_kernels();
    loader.fetch(patch_at(0));
  }

#pragma unroll 1
  for (int round = 0; round < ROUNDS; ++round) {
    const int tile = role.worker + round * Cells::workers;
    const bool last = round == ROUNDS - 1 || tile + Cells::workers >= Cells::tiles;
    Destination destinations[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      destinations[turn] = destination(role, tile, turn * Warps::depth + role.rank);
      if (turn == 0) compute_now(destinations[turn].pair);  // while the loads are under way
    }
    Window sums[UNITS];
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int stage = (round * CHUNKS + chunk) % 2;
      loader.deliver(patch_at(stage));
      wait_for_copies();
      __syncthreads();
      if (chunk + 1 < CHUNKS || !last) {
        const int next = (chunk + 1) % CHUNKS;
        if constexpr (CHUNKS > 1) fetch_weights(next, 1 - stage);
        loader.aim(next == 0 ? tile + Cells::workers : tile, chunk_group(next));
        loader.fetch(patch_at(1 - stage));
      }
      if (chunk == 0) start_from_biases(sums, role);
      multiply_chunk(sums, role, cell_offsets, patch_at(stage), weights_at(stage));
    }
    finish_tile(sums, role, tile, destinations, operands, finish);
    if (last) break;
  }
}
