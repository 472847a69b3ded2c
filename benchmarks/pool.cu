// A max pool on its own, for fusion.py: what forward.cu would need if it did not pool.
// A thread makes one Vector of the pooled map, with its places.
#include <ordering.cuh>

extern "C" __global__ void __launch_bounds__(Block::threads)
    pool(const Vector* unpooled, Vector* pooled, Places* places) {
  constexpr int SIDE = Pooled::side;
  const unsigned index = blockIdx.x * Block::threads + threadIdx.x;
  const unsigned corner =
      (index / Pooled::width * SIDE * Pooled::width + index % Pooled::width) * SIDE;
  follow_earlier_kernels();
  if (index >= Pooled::vectors) return;

  // As in forward.cu, one maximum finds the value and its place: the values are never negative.
  unsigned best[8] = {NO_PLACE, NO_PLACE, NO_PLACE, NO_PLACE,
                      NO_PLACE, NO_PLACE, NO_PLACE, NO_PLACE};
#pragma unroll
  for (int place = 0; place < SIDE * SIDE; ++place) {
    const Vector values = unpooled[corner + place / SIDE * SIDE * Pooled::width + place % SIDE];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const unsigned selector = i % 2 == 0 ? 0x1054 : 0x3254;
      best[i] = max(best[i], pick_bytes(values.pairs[i / 2], place_code(place), selector));
    }
  }
  Vector values;
  Places codes{};
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    values.pairs[pair] = pick_bytes(best[2 * pair], best[2 * pair + 1], 0x7632);
    codes.quads[pair / 2] |= pick_bytes(best[2 * pair], best[2 * pair + 1], 0x1140)
                             << pair % 2 * 16;
  }
  pooled[index] = values;
  places[index] = codes;
}
