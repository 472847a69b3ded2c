// The convolution behind forward.cu and input_gradient.cu, which differ in how they finish. Its
// main loop, `convolve`, is that of warp_convolution.cuh or of warpgroup_convolution.cuh; this
// file has what the two share.
//
// Block (worker, slice) makes one tile of channels for tiles worker, worker + Cells::workers, and
// so on (patch.cuh). It goes through the input's channels in chunks of InputPatch::groups, loading
// the next chunk or tile while it multiplies. If there is room for all the chunks' weights, they
// are loaded only once.
//
// A warp owns Warp::channel_tiles x 16 channels of Warp::cell_tiles x 8 cells. Each row of input
// that it loads serves every filter row, and rows that are padding for all cells are neither
// stored nor multiplied.
#pragma once
#include <moments.cuh>
#include <ordering.cuh>
#include <patch.cuh>
#include <weights.cuh>

constexpr int WARPS = Warps::channel * Warps::cell * Warps::depth;
constexpr int WINDOW = Output::pool * Output::pool;
constexpr int CELL_WINDOWS = Cells::height / Output::pool;
constexpr int TILE_UNITS = Warp::cell_tiles * CELL_WINDOWS;  // for one tile of channels
constexpr int UNITS = Warp::channel_tiles * TILE_UNITS;
constexpr int TILE_CHANNELS = 16 * Warp::channel_tiles * Warps::channel;
constexpr int CHANNEL_TILES = divide_up(8 * Output::groups, TILE_CHANNELS);
constexpr int CHUNKS = Depth::chunks;
constexpr int CELL_ROOM = Warps::cell * Warp::cell_tiles * 8;
static_assert(Cells::width == Output::pool && Cells::height % Output::pool == 0);
static_assert(CELL_ROOM >= Cells::count);

// A unit is what a warp finishes at once: one pooling window of 16 channels in each of 8 cells.
// Values 0 and 1 of its Sums are in the first group of channels, and 2 and 3 in the second. A
// lane's two values are neighbouring cells, or if Warp::by_pixel, neighbouring channels.
using Window = Sums[WINDOW];

// Leaves lane l with channels 2 (l % 4) and the next, of cell l / 4.
__device__ inline HalfPair by_pixel(HalfPair values) {
  return Warp::by_pixel ? values : transposed(values);
}

// The last WARPS warps of a block multiply.
struct WarpRole {
  unsigned lane = thread_index() % 32;
  unsigned warp = thread_index() / 32 - (Block::threads / 32 - WARPS);
  unsigned rank = warp % Warps::depth;
  unsigned team = warp / Warps::depth;
  unsigned first_cell = team % Warps::cell * 8 * Warp::cell_tiles;
  // Within the block.
  unsigned first_group = Warps::channel > 1 ? team / Warps::cell * 2 * Warp::channel_tiles : 0;
  unsigned worker = blockIdx.x % Cells::workers;
  unsigned slice = blockIdx.x / Cells::workers;
  unsigned block_rank = Depth::blocks > 1 ? slice / CHANNEL_TILES : 0;
  unsigned channel_tile = slice - block_rank * CHANNEL_TILES;
  unsigned block_group = channel_tile * (TILE_CHANNELS / 8);
};

struct Operands {
  const Vector* input;
  const Places* places;  // going backward
  const Vector* weights;
  const Vector* constants;  // for each output channel: its bias or, going backward, ChannelNorm
  Moments* moments;         // for a batch norm
  Sums* parts;              // for a team of blocks
  unsigned* arrivals;
  const HalfPair* beside[2];  // maps shaped like the output, for `finish`
};

using InputLoader = PatchLoader<Cells, Input, InputPatch, InputBox>;

__device__ inline int chunk_group(WarpRole role, int chunk) {
  return (role.block_rank * CHUNKS + chunk) * InputPatch::groups;
}

__device__ inline Vector* patch_at(int stage) {
  return shared_memory + stage * InputPatch::vectors;
}

__device__ inline Vector* weights_at(int chunk, int stage) {
  const int slot = !Staged::all_weights ? stage : CHUNKS > 1 ? chunk : 0;
  return shared_memory + Staged::weights_start + slot * Staged::weights;
}

// Going backward, the filter is turned half a circle and its two kinds of channel change roles.
__device__ inline void fetch_weights(const Operands& operands, WarpRole role, int chunk,
                                     int stage) {
  start_weight_copy(weights_at(chunk, stage), operands.weights,
                    Filter::backward ? chunk_group(role, chunk) : role.block_group,
                    Filter::backward ? role.block_group : chunk_group(role, chunk));
}

__device__ inline void fetch_constants(const Operands& operands, WarpRole role) {
  start_constant_copy<TILE_CHANNELS / 8, Staged::constants, Staged::threads>(
      shared_memory + Staged::constants_start, operands.constants, role.block_group,
      Output::groups * (role.block_rank == 0));
}

__device__ inline void start_from_biases(Window (&sums)[UNITS], WarpRole role) {
  const float* biases = reinterpret_cast<const float*>(shared_memory + Staged::constants_start);
  const int channel = 8 * role.first_group + (Warp::by_pixel ? role.lane % 4 * 2 : role.lane / 4);
  constexpr int NEXT = Warp::by_pixel;
#pragma unroll
  for (int i = 0; i < UNITS * WINDOW; ++i) {
    const float* own = biases + channel + 16 * (i / (WINDOW * TILE_UNITS));
    const bool biased = Filter::biased && role.rank == 0;
    sums[i / WINDOW][i % WINDOW] = biased ? Sums{own[0], own[NEXT], own[8], own[8 + NEXT]} : Sums{};
  }
}

// The sums for one pixel of a tile of 8 cells.
__device__ inline Sums& sums_at(Window (&sums)[UNITS], int channel_tile, int cell_tile, int row,
                                int column) {
  Window& window = sums[channel_tile * TILE_UNITS + cell_tile * CELL_WINDOWS + row / Output::pool];
  return window[row % Output::pool * Output::pool + column];
}

// Where a lane's results go, once they are by_pixel: two channels for each of two groups.
struct Destination {
  int image;
  int group;
  int staged_group;  // within the block
  int pair;          // the index of a HalfPair in the output, for the first group
  int live_halves;   // how many of the groups exist

  __device__ bool holds(int half) const { return half < live_halves; }
  __device__ int distance(int half) const { return half * 4 * Output::height * Output::width; }
};

// A lane's cell in one of its warp's tiles of cells, which many units share.
class OwnCell {
 public:
  OwnCell() = default;

  __device__ OwnCell(const WarpRole& role, int tile, unsigned cell_tile) {
    const unsigned cell = role.first_cell + 8 * cell_tile + role.lane / 4;
    const Pixel corner = tile_corner<Cells>(tile);
    const Pixel position = cell_position<Cells>(cell);
    const Pixel pixel = {corner.image + position.image,
                         corner.row / Output::pool + position.row * CELL_WINDOWS,
                         corner.column / Output::pool + position.column};
    const int group = role.block_group + role.first_group;
    const int pair = 4 * map_index<Output>(pixel, group) + static_cast<int>(role.lane % 4);
    first = {pixel.image, group, static_cast<int>(role.first_group), pair, Output::groups - group};
    const bool live = (Cells::count == CELL_ROOM || cell < Cells::count) &&
                      (!Cells::overhang || map_holds<Output>(pixel, 0));
    live_rows = !live ? 0 : Cells::overhang ? Output::height - pixel.row : CELL_WINDOWS;
  }

  __device__ static unsigned tile_of(unsigned unit) {
    return unit / CELL_WINDOWS % Warp::cell_tiles;
  }

  __device__ Destination destination(unsigned unit) const {
    const int rows = unit % CELL_WINDOWS;
    const int groups = unit / TILE_UNITS * 2;
    const int halves = 8 * Output::groups % TILE_CHANNELS == 0 ? 2 : first.live_halves - groups;
    return {first.image, first.group + groups, first.staged_group + groups,
            first.pair + 4 * map_index<Output>({0, rows, 0}, groups),
            rows < live_rows ? halves : 0};
  }

 private:
  Destination first;
  int live_rows;
};

// What the maps that are Output::reads_first and Output::reads_second hold at a Destination.
// Plain loads keep their place among the stores; the compiler would put off read-only ones.
struct Beside {
  HalfPair first[2];
  HalfPair second[2];

  __device__ static Beside at(const Operands& operands, const Destination& to) {
    const auto read = [&](bool wanted, int map, int half) {
      return wanted && to.holds(half) ? (operands.beside[map] + to.pair)[to.distance(half)] : 0;
    };
    return {{read(Output::reads_first, 0, 0), read(Output::reads_first, 0, 1)},
            {read(Output::reads_second, 1, 0), read(Output::reads_second, 1, 1)}};
  }
};

// Stores units, and gathers their moments for a batch norm. finish(window, destination, beside,
// results) gives a unit's HalfPair for each of its two groups.
template <class Finish>
class Storer {
 public:
  __device__ Storer(WarpRole role, HalfPair* output, Finish finish)
      : role(role), output(output), finish(finish) {
    if constexpr (Output::measured) tally.clear();
  }

  // In a warp without a team, units come in order.
  __device__ void store(const Window& window, unsigned unit, const Destination& to,
                        const Beside& beside) {
    HalfPair results[2];
    finish(window, to, beside, results);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (to.holds(half)) (output + to.pair)[to.distance(half)] = results[half];
      const HalfPair counted = to.holds(half) ? results[half] : 0;
      if constexpr (Output::measured)
        tally.add(half, counted, Filter::backward ? beside.first[half] : counted);
    }
    if (Output::measured && (Warps::depth > 1 || (unit + 1) % TILE_UNITS == 0)) {
      tally.fold(unit / TILE_UNITS);
    }
  }

  __device__ void store_moments(Moments* moments) const {
    if constexpr (Output::measured) {
      static_assert(!Output::measured || Depth::blocks == 1);
      tally.template store<Warps::channel, Cells::workers>(
          moments + role.block_group * Cells::workers + role.worker,
          Output::groups - role.block_group);
    }
  }

 private:
  const WarpRole role;
  HalfPair* const output;
  const Finish finish;
  Tally<WARPS, Warp::channel_tiles> tally{shared_memory + Staged::moments_start, role.warp};
};
