// How a kernel orders itself against the others in its stream; plan.py arranges them.
//
// A kernel that follows waits for all earlier ones. A kernel that runs beside its predecessor
// needs only what that one has already waited for, so it starts at once.
#pragma once
#include <hardware.cuh>

__device__ inline void begin_work() {
  if constexpr (!Order::beside) wait_for_earlier_kernels();
  if constexpr (Order::releases_early) let_next_kernel_start();
}

__device__ inline void near_end_of_work() {
  if constexpr (!Order::releases_early) let_next_kernel_start();
}

// The next kernel waits for this one alone, so this one must not end before its predecessor.
__device__ inline void end_work() {
  if (Order::beside && blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) {
    wait_for_earlier_kernels();
  }
}
