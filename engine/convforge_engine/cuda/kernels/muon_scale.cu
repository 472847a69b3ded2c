// The first launch, with Scale::measures, sums the squares of each layer's direction and filters.
// The second divides the direction by its length, which brings it within fp16's range.
#include <moments.cuh>
#include <muon.cuh>

constexpr int TURNS = 5;  // whose loads are under way at once
constexpr int STRIDE = SQUARE_PARTS * Block::threads;

extern "C" __global__ void __launch_bounds__(Block::threads)
    muon_scale(const Filters* layers, const Quad* directions, const Quad* parameters,
               float2* squares, HalfQuad* scaled) {
  const Filters layer = layers[blockIdx.y];
  follow_earlier_kernels();
  const float scale = Scale::measures ? 0.f : 1.f / (lengths(squares).x + Scale::epsilon);
  float sums[16] = {};
  const int end = layer.first + 16 * layer.rows * layer.columns;
#pragma unroll 1
  for (int first = layer.first + blockIdx.x * Block::threads + thread_index(); first < end;
       first += TURNS * STRIDE) {
    Quad own[TURNS], filters[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int index = first + turn * STRIDE;
      own[turn] = index < end ? load_fresh(directions + index) : Quad{};
      filters[turn] = index < end && Scale::measures ? load_fresh(parameters + index) : Quad{};
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const float* values = own[turn].values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[0] += values[i] * values[i];
        sums[1] += filters[turn].values[i] * filters[turn].values[i];
      }
      if (Scale::measures || first + turn * STRIDE >= end) continue;
      scaled[first + turn * STRIDE] = {to_half_pair(scale * values[0], scale * values[1]),
                                       to_half_pair(scale * values[2], scale * values[3])};
    }
  }
  if constexpr (Scale::measures) {
    const float2 totals = block_total(sums, reinterpret_cast<float*>(shared_memory));
    if (thread_index() == 0) squares[blockIdx.y * SQUARE_PARTS + blockIdx.x] = totals;
  }
}
