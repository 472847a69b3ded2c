// How a kernel orders itself against the others in its stream; plan.py and
// training_plan.py arrange them.
//
// No kernel lets the next one start before it has itself waited. So when a kernel starts, only the
// one before it can still be running, and whatever that one does not write is ready to be read.
#pragma once
#include <hardware.cuh>

__device__ inline void follow_earlier_kernels() {
  wait_for_earlier_kernels();
  let_next_kernel_start();
}
