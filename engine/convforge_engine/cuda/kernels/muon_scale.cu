// The first launch, with Scale::measures, sums the squares of each layer's direction and filters.
// The second divides the direction by its length, which brings it within fp16's range.
#include <moments.cuh>
#include <muon.cuh>

extern "C" __global__ void __launch_bounds__(Block::threads)
    muon_scale(const Filters* layers, const Quad* directions, const Quad* parameters,
               float2* squares, HalfQuad* scaled) {
  const Filters layer = layers[blockIdx.y];
  follow_earlier_kernels();
  const float scale = Scale::measures ? 0.f : 1.f / (lengths(squares).x + Scale::epsilon);
  float sums[16] = {};
#pragma unroll 4
  for (int own = blockIdx.x * Block::threads + thread_index();
       own < 16 * layer.rows * layer.columns; own += SQUARE_PARTS * Block::threads) {
    const Quad direction = load_fresh(directions + layer.first + own);
    const float* values = direction.values;
    if constexpr (Scale::measures) {
      const Quad filters = load_fresh(parameters + layer.first + own);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[0] += values[i] * values[i];
        sums[1] += filters.values[i] * filters.values[i];
      }
    } else {
      scaled[layer.first + own] = {to_half_pair(scale * values[0], scale * values[1]),
                                   to_half_pair(scale * values[2], scale * values[3])};
    }
  }
  if constexpr (Scale::measures) {
    const float2 totals = block_total(sums, reinterpret_cast<float*>(shared_memory));
    if (thread_index() == 0) squares[blockIdx.y * SQUARE_PARTS + blockIdx.x] = totals;
  }
}
