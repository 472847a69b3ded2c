// The main loop of convolution.cuh on Hopper, for layers with enough arithmetic (pipeline.cuh).
//
// Cells are the rows of the products, and come from the patch through registers, so any tap is
// just another address. The tensor cores read the weights from shared memory themselves. A strip
// is one column of pixels in 8 cells, and a warp's 16 rows are a pair of strips.
#pragma once
#include <convolution.cuh>
#include <pipeline.cuh>

constexpr int PAIRS = Warp::cell_tiles * Cells::width / 2;
static_assert(Warp::cell_tiles * Cells::width % 2 == 0 && InputPatch::groups % 2 == 0);
static_assert(Warp::by_pixel && WARPS == Warps::cell && Depth::blocks == 1);

// For each pair of strips and filter column, what a lane points at in a patch's first row.
using StripOffsets = int[PAIRS][Filter::width];

__device__ inline void find_strips(StripOffsets& offsets, WarpRole role) {
#pragma unroll
  for (int i = 0; i < PAIRS * Filter::width; ++i) {
    const unsigned strip = i / Filter::width * 2 + role.lane / 8 % 2;
    const unsigned cell = role.first_cell + strip / Cells::width * 8 + role.lane % 8;
    offsets[i / Filter::width][i % Filter::width] =
        cell_offset<Cells, InputPatch>(cell) +
        column_offset<InputPatch>(strip % Cells::width + i % Filter::width, role.lane / 16);
  }
}

__device__ inline SharedOperand filter_at(const Vector* weights, int tap, int group) {
  const int filters = staged_matrix(1, 0, 0);
  const int channels = staged_matrix(0, 0, 1);
  if constexpr (Filter::backward) {
    return {weights + staged_matrix(group, WeightBox::size_b - 1 - tap, 0), filters, channels};
  }
  return {weights + staged_matrix(0, tap, group), channels, filters};
}

// One left operand: a row of the patch, for a pair of strips and two groups.
struct PatchRow {
  int index;
  int row = index % InputPatch::cell_rows;
  int pair = index / InputPatch::cell_rows % PAIRS;
  int filter_column = index / (InputPatch::cell_rows * PAIRS) % Filter::width;
  int group = index / (InputPatch::cell_rows * PAIRS * Filter::width) * 2;
};

__device__ inline void multiply_chunk(Window (&sums)[UNITS], const StripOffsets& strips,
                                      const Vector* patch, const Vector* weights) {
  const auto load = [&](int index, HalfPair(&pixels)[4]) {
    const PatchRow at{index};
    const int offset = row_offset<InputPatch>(at.row) + column_offset<InputPatch>(0, at.group);
    load_matrices<false>(pixels, patch + strips[at.pair][at.filter_column] + offset);
  };
  const auto multiply = [&](int index, const HalfPair(&pixels)[4]) {
    const PatchRow at{index};
#pragma unroll
    for (int filter_row = 0; filter_row < Filter::height; ++filter_row) {
      const int out_row = InputPatch::skipped_rows + at.row - filter_row;
      if (out_row < 0 || out_row >= Cells::height) continue;
      const auto strip = [&](int own) {
        return sums_at(sums, 0, own / Cells::width, out_row, own % Cells::width).values;
      };
      const SumsAt<4 * TILE_UNITS * WINDOW, 2> sum = {strip(2 * at.pair), strip(2 * at.pair + 1)};
      const int tap = filter_row * Filter::width + at.filter_column;
      start_product<Warp::channel_tiles, Filter::backward>(sum, pixels,
                                                           filter_at(weights, tap, at.group));
    }
  };
  constexpr int COUNT = InputPatch::cell_rows * PAIRS * Filter::width * InputPatch::groups / 2;
  multiply_in_batches<COUNT, Warp::batch>(load, multiply);
}

__device__ inline void load_tiles(Pipeline<Ring>& pipeline, const Operands& operands) {
  const WarpRole role;
  InputLoader loader(operands.input, operands.places);
  if constexpr (Order::first) follow_earlier_kernels();  // the update, which writes the weights
  fetch_constants(operands, role);
#pragma unroll 1
  for (int tile = role.worker; tile < Cells::tiles; tile += Cells::workers) {
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      loader.aim(tile, chunk_group(role, chunk));
      pipeline.fill_next([&](int stage) {
        const bool first_tile = tile < Cells::workers;
        if (first_tile || !Staged::all_weights) fetch_weights(operands, role, chunk, stage);
        if (first_tile && chunk == 0 && !Order::first) follow_earlier_kernels();
        loader.fetch(patch_at(stage));
        loader.deliver(patch_at(stage));
      });
    }
  }
}

// A warp's outputs in one tile. What lies beside a unit is asked for Warp::lead units early, as far
// as the registers allow, and for the first of them before the products.
class Outputs {
 public:
  __device__ Outputs(const WarpRole& role, int tile, const Operands& operands)
      : operands(operands) {
#pragma unroll
    for (int i = 0; i < Warp::cell_tiles; ++i) {
      cells[i] = OwnCell(role, tile, i);
    }
#pragma unroll
    for (int unit = 0; unit < Warp::lead; ++unit) {
      fetch(unit);
    }
  }

  template <class Finish>
  __device__ void store(const Window (&sums)[UNITS], Storer<Finish>& storer) {
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      storer.store(sums[unit], unit, destination(unit), beside[unit]);
      fetch(unit + Warp::lead);
    }
  }

 private:
  __device__ Destination destination(int unit) const {
    return cells[OwnCell::tile_of(unit)].destination(unit);
  }

  __device__ void fetch(int unit) {
    if (unit < UNITS) beside[unit] = Beside::at(operands, destination(unit));
  }

  const Operands& operands;
  OwnCell cells[Warp::cell_tiles];
  Beside beside[UNITS];
};

template <class Finish>
__device__ inline void multiply_tiles(Pipeline<Ring>& pipeline, const Operands& operands,
                                      HalfPair* output, Finish finish) {
  const WarpRole role;
  Storer storer(role, output, finish);
  StripOffsets strips;
  find_strips(strips, role);
  follow_earlier_kernels();
  if constexpr (Filter::biased) pipeline.wait_for_next();  // they come with the first stage
#pragma unroll 1
  for (int tile = role.worker; tile < Cells::tiles; tile += Cells::workers) {
    Outputs outputs(role, tile, operands);
    Window sums[UNITS];
    start_from_biases(sums, role);
    settle(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      pipeline.use_next([&](int stage) {
        multiply_chunk(sums, strips, patch_at(stage), weights_at(chunk, stage));
      });
    }
    settle(sums);
    outputs.store(sums, storer);
  }
  storer.store_moments(operands.moments);
}

template <class Finish>
__device__ inline void convolve(const Operands& operands, HalfPair* output, Finish finish) {
  Pipeline<Ring> pipeline;
  pipeline.run([&] { load_tiles(pipeline, operands); },
               [&] { multiply_tiles(pipeline, operands, output, finish); });
}
