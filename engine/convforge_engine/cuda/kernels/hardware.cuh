// Every instruction that C++ cannot spell, and every difference between GPU generations, but for
// those in hopper.cuh.
//
// Target::capability selects the instructions; it may be older than the GPU that runs them.
#pragma once
#include <types.cuh>

extern __shared__ Vector shared_memory[];

// From Hopper on, a kernel starts while those before it in the stream still run. Until it has
// waited, it may touch only what they leave alone.
__device__ inline void wait_for_earlier_kernels() {
  if constexpr (Target::capability >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void let_next_kernel_start() {
  if constexpr (Target::capability >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

// Waiting empties this multiprocessor's cache. To read through it any earlier, empty it first.
__device__ inline void forget_cached_memory() {
  if constexpr (Target::capability >= 90) asm volatile("fence.acquire.gpu;" ::: "memory");
}

// Reads past this multiprocessor's cache, which may be stale until the kernel has waited.
template <class T>
__device__ inline T load_fresh(const T* source) {
  T value;
  unsigned* words = reinterpret_cast<unsigned*>(&value);
  if constexpr (sizeof(T) == 16) {
    asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(source));
  } else {
    static_assert(sizeof(T) == 8);
    asm volatile("ld.global.cg.v2.b32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(source));
  }
  return value;
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Starts a copy to shared memory. If the source is not `present`, zeros are written instead.
//
// SCATTERED is for neighbouring sources whose targets lie apart. Such copies go through this
// multiprocessor's cache, as they would otherwise ask L2 for the same sector more than once.
template <bool SCATTERED, class Unit>
__device__ inline void start_copy(Unit* target, const Unit* source, bool present) {
#define START_COPY(cache)                                                              \
  asm volatile(                                                                        \
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"                                \
      "cp.async." cache ".shared.global [%0], [%1], %3, absent; }"                     \
      :                                                                                \
      : "r"(shared_address(target)), "l"(source), "r"(static_cast<unsigned>(present)), \
        "n"(sizeof(Unit))                                                              \
      : "memory")
  if constexpr (Target::capability < 80) {
    *target = present ? *source : Unit{};
  } else if constexpr (SCATTERED) {
    START_COPY("ca");
  } else {
    START_COPY("cg");
  }
#undef START_COPY
}

__device__ inline void wait_for_copies() {
  if constexpr (Target::capability >= 80) asm volatile("cp.async.wait_all;" ::: "memory");
}

// Loads COUNT 8x8 matrices. Lanes 8m to 8m + 7 each point at a row of matrix m. Lane l receives
// columns 2 (l % 4) and the next of row l / 4, of each matrix or of its transpose.
template <bool TRANSPOSED, int COUNT>
__device__ inline void load_matrices(HalfPair (&to)[COUNT], const Vector* row) {
#define LOAD_MATRICES(shape, registers, address, ...)                                       \
  if constexpr (TRANSPOSED) {                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.trans." shape ".shared.b16 " registers address \
                 : __VA_ARGS__                                                              \
                 : "r"(shared_address(row))                                                 \
                 : "memory");                                                               \
  } else {                                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8." shape ".shared.b16 " registers address       \
                 : __VA_ARGS__                                                              \
                 : "r"(shared_address(row))                                                 \
                 : "memory");                                                               \
  }
  if constexpr (COUNT == 1) {
    LOAD_MATRICES("x1", "{%0}", ", [%1];", "=r"(to[0]))
  } else if constexpr (COUNT == 2) {
    LOAD_MATRICES("x2", "{%0, %1}", ", [%2];", "=r"(to[0]), "=r"(to[1]))
  } else {
    LOAD_MATRICES("x4", "{%0, %1, %2, %3}", ", [%4];", "=r"(to[0]), "=r"(to[1]), "=r"(to[2]),
                  "=r"(to[3]))
  }
#undef LOAD_MATRICES
}

// The transpose of an 8x8 matrix that the warp holds as load_matrices leaves it.
__device__ inline HalfPair transposed(HalfPair matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// sums[16x8] += left[16 x 8 DEPTH] * transpose(right[8 x 8 DEPTH]), on the tensor cores.
// `left` holds its upper then its lower matrix for each 8 of depth.
template <int DEPTH>
__device__ inline void multiply_add(Sums& sums, const HalfPair (&left)[2 * DEPTH],
                                    const HalfPair (&right)[DEPTH]) {
  float* to = sums.values;
  if constexpr (DEPTH == 2 && Target::capability >= 80) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
  } else {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
          : "r"(left[2 * i]), "r"(left[2 * i + 1]), "r"(right[i]));
    }
  }
}

__device__ inline unsigned short to_half(float value) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

__device__ inline float from_half(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

__device__ inline HalfPair to_half_pair(float first, float second) {
  if constexpr (Target::capability >= 80) {
    HalfPair pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
  } else {
    return to_half(first) | static_cast<unsigned>(to_half(second)) << 16;
  }
}

__device__ inline HalfPair add_pairs(HalfPair first, HalfPair second) {
  asm("add.f16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  return first;
}

// About as exact as fp16.
__device__ inline float fast_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// A barrier for only COUNT of the block's threads.
template <int COUNT>
__device__ inline void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
}

// Each hex digit of `selector` picks one of the 8 bytes; adding 8 spreads its top bit instead.
__device__ inline unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// The compiler would take two instructions for this.
__device__ inline int with_low_four_bits(int bits, int low) {
  asm("lop3.b32 %0, %0, ~15, %1, 0xea;" : "+r"(bits) : "r"(low));
  return bits;
}

// Has `value` computed by this point, such as before a wait, rather than where it is first used.
__device__ inline void compute_now(int& value) {
  asm volatile("" : "+r"(value));
}

// Knowing the bound lets the compiler drop range checks and shorten divisions.
__device__ inline unsigned thread_index() {
  __builtin_assume(threadIdx.x < Block::threads);
  return threadIdx.x;
}
