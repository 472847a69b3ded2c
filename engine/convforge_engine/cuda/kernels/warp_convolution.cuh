// The main loop of convolution.cuh for any GPU. Every warp loads, and multiplies by itself, with
// channels as the rows of its products.
//
// Where there are too few outputs to fill the GPU, a team of Warps::depth warps shares out each
// chunk, and a team of Depth::blocks blocks shares out the chunks.
#pragma once
#include <convolution.cuh>
#include <team.cuh>

constexpr int TURNS = divide_up(UNITS, Warps::depth);
constexpr int ROUNDS = divide_up(Cells::tiles, Cells::workers);
static_assert(Block::threads == 32 * WARPS && !Warp::by_pixel);

// The depth is a list of items, each a filter column and a group, taken SPAN at a time.
constexpr int ITEMS = Filter::width * InputPatch::groups;
constexpr int SPAN = ITEMS % 2 == 0 ? 2 : 1;

// The row that a lane points at for the filter's first row and the warp's first channels.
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
        multiply_add(sums_at(sums, tile, cell_tile, out_row, column), filter[filter_row][tile],
                     inputs);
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

// Stores each of the warp's units whose totals it ends up with.
template <class Finish>
__device__ inline void finish_tile(Window (&sums)[UNITS], WarpRole role, int tile,
                                   const Destination (&destinations)[TURNS],
                                   const Operands& operands, Storer<Finish>& storer) {
  Vector* scratch = shared_memory + Staged::scratch_start;
  finish_as_team<Warps::depth, WARPS>(sums, scratch, [&](int turn, Window& window) {
    if constexpr (Depth::blocks > 1) {
      const int team =
          (tile * CHANNEL_TILES + role.channel_tile) * Warps::cell * Warps::channel + role.team;
      const int unit = team * UNITS + turn * Warps::depth + role.rank;
      Sums* parts = operands.parts + unit * Depth::blocks * WINDOW * 32;
      if (!last_to_arrive<Depth::blocks>(window, role.block_rank, parts, operands.arrivals + unit))
        return;
    }
    storer.store(window, turn * Warps::depth + role.rank, destinations[turn],
                 Beside::at(operands, destinations[turn]));
  });
}

template <class Finish>
__device__ inline void convolve(const Operands& operands, HalfPair* output, Finish finish) {
  const WarpRole role;
  InputLoader loader(operands.input, operands.places);
  Storer storer(role, output, finish);
  int cell_offsets[Warp::cell_tiles];
#pragma unroll
  for (int tile = 0; tile < Warp::cell_tiles; ++tile) {
    cell_offsets[tile] = cell_offset<Cells, InputPatch>(role.first_cell + 8 * tile + role.lane % 8);
    compute_now(cell_offsets[tile]);
  }
  loader.aim(role.worker, chunk_group(role, 0));
  // The first layer follows the update, so its input is ready early; the others' weights are.
  if constexpr (Order::first) {
    forget_cached_memory();
    loader.fetch(patch_at(0));
    follow_earlier_kernels();
  }
  fetch_weights(operands, role, 0, 0);
  fetch_constants(operands, role);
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
      const unsigned unit = turn * Warps::depth + role.rank;
      destinations[turn] = OwnCell(role, tile, OwnCell::tile_of(unit)).destination(unit);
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
        if constexpr (CHUNKS > 1) fetch_weights(operands, role, next, 1 - stage);
        loader.aim(next == 0 ? tile + Cells::workers : tile, chunk_group(role, next));
        loader.fetch(patch_at(1 - stage));
      }
      if (chunk == 0) start_from_biases(sums, role);
      multiply_chunk(sums, role, cell_offsets, patch_at(stage), weights_at(chunk, stage));
    }
    finish_tile(sums, role, tile, destinations, operands, storer);
    if (last) break;
  }
  storer.store_moments(operands.moments);
}
