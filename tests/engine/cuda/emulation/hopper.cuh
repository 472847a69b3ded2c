// Stands in for the engine's hopper.cuh. A product is done at once, by each warp alone.
#pragma once
#include <hardware.cuh>

struct alignas(8) Barrier {
  short arrivals, missing, parity;
};

inline void set_up(Barrier* barrier, int arrivals) {
  *barrier = {short(arrivals), short(arrivals), 0};
}

inline void arrive(Barrier* barrier) {
  if (--barrier->missing == 0) *barrier = {barrier->arrivals, barrier->arrivals, !barrier->parity};
}

inline void hold_for_copies(Barrier*) {
  wait_for_copies();
}

inline void wait_for_phase(Barrier* barrier, int parity) {
  while (barrier->parity == parity) {
    emulation::self().waiting = true;
    emulation::pause();
  }
}

template <int COUNT>
void use_registers() {
  static_assert(COUNT % 8 == 0 && 24 <= COUNT && COUNT <= 256);
}
template <int PENDING>
void close_products() {}
inline void open_products() {}
inline void show_shared_memory_to_products() {}
inline void settle(auto&) {}

struct SharedOperand {
  const Vector* first;
  int depth_stride, group_stride;
};

[[gnu::noinline]] static Sums product_with_group(const HalfPair (&left)[4], const Vector* first,
                                                 int depth_stride, bool is_transposed) {
  using namespace emulation;
  HalfPair right[2];
  for (int depth = 0; depth < 2; ++depth) {
    const Vector* matrix = first + depth * depth_stride;
    assert(in_shared_memory(matrix) && in_shared_memory(matrix + 7));
    const int column = lane() / 4;
    const auto across = [&](int k) { return half_of(matrix[k].pairs[column / 2], column % 2); };
    right[depth] = is_transposed ? across(lane() % 4 * 2) | across(lane() % 4 * 2 + 1) << 16
                                 : matrix[column].pairs[lane() % 4];
  }
  Sums sums{};
  multiply_add(sums, left, right);
  return sums;
}

template <int TILE_STRIDE, int GROUP_STRIDE>
struct SumsAt {
  float *upper, *lower;
};

template <int TILES, bool TRANSPOSED, int TILE_STRIDE, int GROUP_STRIDE>
void start_product(SumsAt<TILE_STRIDE, GROUP_STRIDE> to, const HalfPair (&left)[4],
                   SharedOperand right) {
  assert(max(right.depth_stride, right.group_stride) < 1 << 14);
  for (int group = 0; group < 2 * TILES; ++group) {
    const Vector* first = right.first + group * right.group_stride;
    const Sums sums = product_with_group(left, first, right.depth_stride, TRANSPOSED);
    for (int i = 0; i < 4; ++i) {
      (i < 2 ? to.upper : to.lower)[group / 2 * TILE_STRIDE + group % 2 * GROUP_STRIDE + i % 2] +=
          sums.values[i];
    }
  }
}
