// Shares a four-dimensional box of copies among a block's threads.
//
// The threads form a smaller box (geometry.py), which is stepped through the large one. So a
// thread's addresses are one base plus constants, and a copy costs little more than its load.
#pragma once
#include <hardware.cuh>

struct Point {
  int a, b, c, d;  // from the outermost dimension to the innermost
};

template <class Box>
struct Walk {
  static constexpr int TURNS_B = divide_up(Box::size_b, Box::threads_b);
  static constexpr int TURNS_C = divide_up(Box::size_c, Box::threads_c);
  static constexpr int TURNS_D = divide_up(Box::size_d, Box::threads_d);
  static constexpr int TURNS = divide_up(Box::size_a, Box::threads_a) * TURNS_B * TURNS_C * TURNS_D;
  static constexpr int PLANE = Box::threads_c * Box::threads_d;

  const Point own = {static_cast<int>(thread_index() / (Box::threads_b * PLANE)),
                     static_cast<int>(thread_index() / PLANE % Box::threads_b),
                     static_cast<int>(thread_index() / Box::threads_d % Box::threads_c),
                     static_cast<int>(thread_index() % Box::threads_d)};

  // Calls visit(turn, step) for each of this thread's points, which is `own` plus `step`.
  template <class Visit>
  __device__ void each(Visit visit) const {
    if (own.a >= Box::threads_a) return;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const Point step = {turn / (TURNS_B * TURNS_C * TURNS_D) * Box::threads_a,
                          turn / (TURNS_C * TURNS_D) % TURNS_B * Box::threads_b,
                          turn / TURNS_D % TURNS_C * Box::threads_c,
                          turn % TURNS_D * Box::threads_d};
      if (within(own.a, step.a, Box::threads_a, Box::size_a) &&
          within(own.b, step.b, Box::threads_b, Box::size_b) &&
          within(own.c, step.c, Box::threads_c, Box::size_c) &&
          within(own.d, step.d, Box::threads_d, Box::size_d)) {
        visit(turn, step);
      }
    }
  }

  __device__ static bool within(int own, int step, int threads, int size) {
    return step + threads <= size || own < size - step;
  }
};
