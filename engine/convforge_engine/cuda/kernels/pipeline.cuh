// Divides a Hopper block's work: its first warpgroup fills a ring of stages in shared memory, and
// the others multiply them. Loading thus costs the tensor cores no time.
#pragma once
#include <hopper.cuh>

constexpr int LOADING_THREADS = 128;

template <class Ring>
class Pipeline {
 public:
  template <class Load, class Multiply>
  __device__ void run(Load load, Multiply multiply) {
    if (thread_index() < Ring::stages) {
      set_up(filled + thread_index(), LOADING_THREADS);
      set_up(emptied + thread_index(), Block::threads - LOADING_THREADS);
    }
    __syncthreads();
    // Through a shuffle, so that the compiler knows that a whole warp takes the same branch.
    if (__shfl_sync(0xffffffffu, thread_index(), 0) < LOADING_THREADS) {
      use_registers<Ring::loading_registers>();
      load();
      wait_for_copies();
    } else {
      use_registers<Ring::multiplying_registers>();
      multiply();
    }
  }

  template <class Fill>
  __device__ void fill_next(Fill fill) {
    wait_for_phase(emptied + stage, 1 - parity);
    fill(stage);
    hold_for_copies(filled + stage);
    arrive(filled + stage);
    advance();
  }

  __device__ void wait_for_next() const { wait_for_phase(filled + stage, parity); }

  template <class Use>
  __device__ void use_next(Use use) {
    wait_for_next();
    show_shared_memory_to_products();
    use(stage);
    arrive(emptied + stage);
    advance();
  }

 private:
  __device__ void advance() {
    if (++stage < Ring::stages) return;
    stage = 0;
    parity = 1 - parity;
  }

  Barrier* const filled = reinterpret_cast<Barrier*>(shared_memory + Ring::barriers_start);
  Barrier* const emptied = filled + Ring::stages;
  int stage = 0;
  int parity = 0;
};

// Calls load(i, left) and then multiply(i, left) for each of COUNT left operands. A batch is
// loaded while the one before it is multiplied, and all products are done on return.
//
// It recurses because the compiler declines to unroll a loop this large, and would then keep the
// sums in memory.
template <int COUNT, int BATCH, int FIRST = 0, class Load, class Multiply>
__device__ __forceinline__ void multiply_in_batches(Load load, Multiply multiply) {
  constexpr int OWN = COUNT - FIRST < BATCH ? COUNT - FIRST : BATCH;
  constexpr bool MORE = FIRST + OWN < COUNT;
  HalfPair left[OWN][4];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    load(FIRST + i, left[i]);
  }
  open_products();
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    multiply(FIRST + i, left[i]);
  }
  close_products<MORE>();
  if constexpr (MORE) multiply_in_batches<COUNT, BATCH, FIRST + OWN>(load, multiply);
}
