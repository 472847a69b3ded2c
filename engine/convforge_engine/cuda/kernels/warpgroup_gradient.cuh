// The main loop of weight_gradients.cu on Hopper, for layers with enough arithmetic (pipeline.cuh).
//
// A warp's 16 rows are the channels of a pair of items, and come from the input patch through
// registers. The columns are all the block's filters. The tensor cores read their gradients from
// shared memory themselves, so in this patch the cells lie side by side, with zeros after the last.
//
// Each layer is a launch of its own, since several in one would be slow to compile. They still
// run side by side: only the one that leads waits at its start. The others wait at their end, so
// that in ordering.cuh all count as one.
#pragma once
#include <gradient.cuh>
#include <pipeline.cuh>
#include <slice_update.cuh>

template <class Layer>
class WeightGradient {
  using Own = GradientBlock<Layer>;
  using Cells = Layer::Cells;
  using Filter = Layer::Filter;
  using GradientPatch = Layer::GradientPatch;
  using InputPatch = Layer::InputPatch;
  using Ring = Layer::Ring;
  using Warp = Layer::Warp;

  static constexpr int PAIRS = Warp::items / 2;
  static constexpr int GROUPS = GradientPatch::groups;
  static constexpr int THREADS = 32 * Layer::Warps::item;  // that multiply
  static_assert(Block::threads == LOADING_THREADS + THREADS);
  static_assert(Layer::Warps::item * Warp::items >= Own::ITEMS && Warp::items % 2 == 0);
  static_assert(GROUPS == 2 * Warp::filter_tiles && Warp::filter_tiles <= Layer::Warps::item);

  using Totals = Sums[PAIRS][Filter::height][GROUPS];

  const Own block{};
  const unsigned lane = thread_index() % 32;
  const unsigned warp = (thread_index() - LOADING_THREADS) / 32;
  Pipeline<Ring> pipeline;

 public:
  __device__ void run(const Buffers& buffers, const Rule& rule) {
    clear_spare_cells();
    Layer::leads ? wait_for_earlier_kernels() : forget_cached_memory();
    let_next_kernel_start();
    pipeline.run([&] { load_tiles(buffers); }, [&] { multiply_tiles(buffers, rule); });
  }

 private:
  __device__ static void clear_spare_cells() {
    constexpr int RUNS = Cells::height * Cells::width * GROUPS;
    const int cell = Cells::count + thread_index() % 16;
    if (cell >= GradientPatch::phase_stride) return;
    for (int i = thread_index() / 16; i < Ring::stages * RUNS; i += Block::threads / 16) {
      Own::gradients_at(i / RUNS)[i % RUNS * GradientPatch::phase_stride + cell] = {};
    }
  }

  __device__ void load_tiles(const Buffers& buffers) {
    auto loaders = Own::loaders(buffers);
#pragma unroll 1
    for (int tile = block.worker; tile < Cells::tiles; tile += Cells::workers) {
      block.aim(loaders, tile);
      pipeline.fill_next([&](int stage) {
        loaders.gradients.fetch(Own::gradients_at(stage));
        loaders.inputs.fetch(Own::inputs_at(stage));
        loaders.gradients.deliver(Own::gradients_at(stage));
      });
    }
  }

  __device__ void multiply_tiles(const Buffers& buffers, const Rule& rule) {
    Totals totals = {};
    settle(totals);
    Sums biases{};  // warp w has those of tile w
    const bool sums_biases = block.sums_biases && warp < Warp::filter_tiles;
#pragma unroll 1
    for (int tile = block.worker; tile < Cells::tiles; tile += Cells::workers) {
      pipeline.use_next([&](int stage) {
#pragma unroll 1
        for (int first_cell = 0; first_cell < Cells::count; first_cell += 16) {
          multiply_cells(totals, stage, first_cell);
          if (sums_biases) add_biases(biases, Own::gradients_at(stage) + first_cell);
        }
      });
    }
    settle(totals);
    if constexpr (Layer::Update::here) sync_threads<THREADS>();  // its gradient replaces the ring
    store(buffers.partials, totals);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!sums_biases || lane % 4 != 0 || !block.has_filters(2 * warp + half)) continue;
      block.biases(buffers.partials, 2 * warp + half)[lane / 4] = biases.values[2 * half];
    }
    if constexpr (Layer::Update::here) {
      sync_threads<THREADS>();
      SliceUpdate<Layer, THREADS>{block}.run(buffers.trained, rule, 32 * warp + lane);
    }
    if (!Layer::leads && blockIdx.x == 0 && warp == 0) wait_for_earlier_kernels();
  }

  // One left operand: a pixel of 16 cells, for a pair of items.
  struct PatchRow {
    int index;
    int row = index % InputPatch::cell_rows;
    int pair = index / InputPatch::cell_rows % PAIRS;
    int column = index / (InputPatch::cell_rows * PAIRS);
  };

  __device__ void multiply_cells(Totals& totals, int stage, int first_cell) const {
    const Vector* cell = Own::inputs_at(stage) +
                         cell_offset<Cells, InputPatch>(first_cell + lane / 16 * 8 + lane % 8);
    const auto load = [&](int index, HalfPair(&channels)[4]) {
      const PatchRow at{index};
      const unsigned item = warp * Warp::items + 2 * at.pair + lane / 8 % 2;
      const int offset = Own::item_offset(item, at.column) + row_offset<InputPatch>(at.row);
      load_matrices<true>(channels, cell + offset);
    };
    const auto multiply = [&](int index, const HalfPair(&channels)[4]) {
      const PatchRow at{index};
#pragma unroll
      for (int filter_row = 0; filter_row < Filter::height; ++filter_row) {
        const int out_row = Own::other_row(at.row, filter_row);
        if (out_row < 0 || out_row >= Cells::height) continue;
        float* own = totals[at.pair][filter_row][0].values;
        const Vector* first =
            Own::gradients_at(stage) + first_cell + pixel_offset(out_row, at.column);
        const SharedOperand gradients = {first, 8, column_offset<GradientPatch>(0, 1)};
        start_product<Warp::filter_tiles, true>(SumsAt<8, 4>{own, own + 2}, channels, gradients);
      }
    };
    multiply_in_batches<InputPatch::cell_rows * PAIRS * Cells::width, Warp::batch>(load, multiply);
  }

  __device__ static int pixel_offset(int row, int column) {
    return row_offset<GradientPatch>(row) + column_offset<GradientPatch>(column, 0);
  }

  __device__ void add_biases(Sums& biases, const Vector* cells) const {
    const Vector* own =
        cells + lane / 16 * 8 + lane % 8 + column_offset<GradientPatch>(0, 2 * warp + lane / 8 % 2);
#pragma unroll
    for (int pixel = 0; pixel < Cells::height * Cells::width; ++pixel) {
      HalfPair gradients[4];
      load_matrices<true>(gradients,
                          own + pixel_offset(pixel / Cells::width, pixel % Cells::width));
      add_to_biases(biases, gradients);
    }
  }

  // A lane has two filters of one channel, for each item of a pair.
  __device__ void store(float* partials, const Totals& totals) const {
#pragma unroll
    for (int own = 0; own < Warp::items; ++own) {
      const unsigned item = warp * Warp::items + own;
      if (!block.has_item(item)) continue;
      float* matrices = block.first_matrix(partials, 0, item) + lane % 4 * 16 + lane / 4;
#pragma unroll
      for (int i = 0; i < GROUPS * Filter::height; ++i) {
        const int filters = i / Filter::height;
        const int filter_row = i % Filter::height;
        const float* pair = &totals[own / 2][filter_row][filters].values[own % 2 * 2];
        if (!block.has_filters(filters)) break;
        matrices[Own::distance(filters, filter_row)] = pair[0];
        matrices[Own::distance(filters, filter_row) + 8] = pair[1];
      }
    }
  }
};
