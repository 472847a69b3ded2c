// Instructions that only Hopper has: products by a warpgroup of four warps, which run in the
// background, and what it takes to keep them fed.
#pragma once
#include <hardware.cuh>

// Passes to its next phase each time a set number of threads has arrived.
struct alignas(8) Barrier {
  unsigned words[2];
};

__device__ inline void set_up(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

__device__ inline void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Keeps the barrier in its phase until the copies that this thread has started are done.
__device__ inline void hold_for_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// Waits for the end of the last phase with this parity. An odd one has ended at the start.
__device__ inline void wait_for_phase(Barrier* barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"
      "@!ended bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// A block starts with its registers shared evenly. A warpgroup may pass some on to the others.
template <int COUNT>
__device__ inline void use_registers() {
  if constexpr (COUNT <= 65536 / Block::threads) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  }
}

// The tensor cores read shared memory by another route than threads write it.
__device__ inline void show_shared_memory_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Call after writing any register that the next products use.
__device__ inline void open_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Ends a batch of products, and waits until only the last PENDING batches are under way.
template <int PENDING>
__device__ inline void close_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING)
               : "memory");
}

// Keeps the compiler from moving the first or last use of sums in among their products.
__device__ inline void settle(Sums& sums) {
  float* own = sums.values;
  asm volatile("" : "+f"(own[0]), "+f"(own[1]), "+f"(own[2]), "+f"(own[3])::"memory");
}

template <class Inner, int COUNT>
__device__ inline void settle(Inner (&array)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    settle(array[i]);
  }
}

// A product's right operand, as 8x8 matrices in shared memory: 2 of depth, for each group of 8
// columns. A matrix has a Vector for each column or, if it is transposed, for each unit of depth.
struct SharedOperand {
  const Vector* first;
  int depth_stride;  // in Vectors
  int group_stride;
};

// Where a product's sums lie: for each group of 8 columns, a lane has two floats of the upper 8
// rows and two of the lower. Groups come in tiles of two.
template <int TILE_STRIDE, int GROUP_STRIDE>
struct SumsAt {
  float* upper;
  float* lower;
};

// sums[16 x 16 TILES] += left[16x16] * right[16 x 16 TILES], in each warp of a warpgroup, with
// `left` as for multiply_add.
template <int TILES, bool TRANSPOSED, int TILE_STRIDE, int GROUP_STRIDE>
__device__ inline void start_product(SumsAt<TILE_STRIDE, GROUP_STRIDE> sums,
                                     const HalfPair (&left)[4], SharedOperand right) {
  const unsigned low = shared_address(right.first) / 16 + (right.depth_stride << 16);
  const auto descriptor = static_cast<unsigned long long>(right.group_stride) << 32 | low;
  // An instruction has to name each of its registers.
#define NAMES_1 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_2 NAMES_1 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_3 NAMES_2 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_4 NAMES_3 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_5 NAMES_4 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_6 NAMES_5 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_7 NAMES_6 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_8 NAMES_7 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define GROUP(at) \
  "+f"(sums.upper[at]), "+f"(sums.upper[at + 1]), "+f"(sums.lower[at]), "+f"(sums.lower[at + 1])
#define TILE(tile) GROUP(tile* TILE_STRIDE), GROUP(tile* TILE_STRIDE + GROUP_STRIDE)
#define SUMS_1 TILE(0)
#define SUMS_2 SUMS_1, TILE(1)
#define SUMS_3 SUMS_2, TILE(2)
#define SUMS_4 SUMS_3, TILE(3)
#define SUMS_5 SUMS_4, TILE(4)
#define SUMS_6 SUMS_5, TILE(5)
#define SUMS_7 SUMS_6, TILE(6)
#define SUMS_8 SUMS_7, TILE(7)
#define PRODUCT(tiles, shape, operands)                                                     \
  if constexpr (TILES == tiles) {                                                           \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 {" NAMES_##tiles       \
                 "}, " operands ";"                                                         \
                 : SUMS_##tiles                                                             \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(descriptor), \
                   "n"(int{TRANSPOSED}));                                                   \
  }
  static_assert(1 <= TILES && TILES <= 8);
  PRODUCT(1, "m64n16k16", "{%8, %9, %10, %11}, %12, 1, 1, 1, %13")
  PRODUCT(2, "m64n32k16", "{%16, %17, %18, %19}, %20, 1, 1, 1, %21")
  PRODUCT(3, "m64n48k16", "{%24, %25, %26, %27}, %28, 1, 1, 1, %29")
  PRODUCT(4, "m64n64k16", "{%32, %33, %34, %35}, %36, 1, 1, 1, %37")
  PRODUCT(5, "m64n80k16", "{%40, %41, %42, %43}, %44, 1, 1, 1, %45")
  PRODUCT(6, "m64n96k16", "{%48, %49, %50, %51}, %52, 1, 1, 1, %53")
  PRODUCT(7, "m64n112k16", "{%56, %57, %58, %59}, %60, 1, 1, 1, %61")
  PRODUCT(8, "m64n128k16", "{%64, %65, %66, %67}, %68, 1, 1, 1, %69")
}
