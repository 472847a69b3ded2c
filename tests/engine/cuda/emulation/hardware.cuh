// Stands in for the engine's hardware.cuh, so that g++ can run the kernels on a CPU.
//
// Each thread is a coroutine. A warp runs alone from one barrier to the next, and shared memory
// and unfinished copies read as NaN, so a missing barrier or wait spoils the result.
#pragma once

#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(...)
#define __builtin_assume(fact) assert(fact)
#define __expf expf
#define __logf logf
#define fast_tanh tanhf
#include <types.cuh>

using std::max, std::min;

namespace emulation {

struct Thread {
  jmp_buf paused;
  ucontext_t start;
  bool started, ended, at_barrier, waiting;
  int exchanges;
  std::vector<std::pair<HalfQuad*, HalfQuad>> copies;
  char stack[1 << 16];
};

static Thread* threads;
static jmp_buf scheduler;
static void* const* arguments;

}  // namespace emulation

static struct {
  unsigned x, y;
} threadIdx, blockIdx, gridDim;
struct float2 {
  float x, y;
};
static Vector shared_memory[Block::shared_bytes / sizeof(Vector) + 1];

namespace emulation {

inline Thread& self() {
  return threads[threadIdx.x];
}
inline int lane() {
  return threadIdx.x % 32;
}

[[gnu::noinline]] static void pause() {
  if (!_setjmp(self().paused)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] static void resume(void (*body)()) {
  Thread& thread = self();
  if (_setjmp(scheduler)) return;
  if (std::exchange(thread.started, true)) _longjmp(thread.paused, 1);
  getcontext(&thread.start);
  thread.start.uc_stack = {thread.stack, 0, sizeof thread.stack};
  makecontext(&thread.start, body, 0);
  setcontext(&thread.start);
}

// Every lane of the warp offers a value, and gets all 32.
template <class T>
[[gnu::noinline]] static const T* exchange(const T& value) {
  static T offered[2][32];
  T* row = offered[self().exchanges++ % 2];
  row[lane()] = value;
  pause();
  return row;
}

static void run_block(void (*body)()) {
  memset(shared_memory, 0xff, sizeof shared_memory);
  for (int i = 0; i < Block::threads; ++i) {
    Thread& thread = threads[i];
    thread.started = thread.ended = thread.at_barrier = thread.waiting = thread.exchanges = 0;
  }
  for (bool alive = true; std::exchange(alive, false);) {
    for (int first = 0; first < Block::threads; first += 32) {
      for (bool running = true; std::exchange(running, false);) {
        for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) {
          if (self().ended || self().at_barrier || self().waiting) continue;
          resume(body);
          running = true;
        }
      }
    }
    // A barrier opens once no thread is left that waits for something else.
    for (int i = 0; i < Block::threads; ++i) {
      alive |= std::exchange(threads[i].waiting, false);
    }
    for (int i = 0, opens = !alive; opens && i < Block::threads; ++i) {
      alive |= std::exchange(threads[i].at_barrier, false);
    }
  }
  assert(shared_memory[std::size(shared_memory) - 1].pairs[0] == ~0u);
}

template <class... Parameters>
static void call(void (*kernel)(Parameters...)) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    kernel(*reinterpret_cast<const Parameters*>(arguments + I)...);
  }(std::index_sequence_for<Parameters...>{});
}

template <auto KERNEL>
static void launch(unsigned count_x, unsigned count_y, void* const* pointers) {
  gridDim = {count_x, count_y};
  arguments = pointers;
  threads = new Thread[Block::threads];
  for (blockIdx.y = 0; blockIdx.y < count_y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < count_x; ++blockIdx.x) {
      run_block([] {
        call(KERNEL);
        self().ended = true;
        _longjmp(scheduler, 1);
      });
    }
  }
  delete[] threads;
}

inline bool in_shared_memory(const void* address) {
  return address >= shared_memory && address < std::end(shared_memory) - 1;
}

inline unsigned half_of(HalfPair pair, int which) {
  return pair >> 16 * which & 0xffff;
}

}  // namespace emulation

inline void __syncthreads() {
  emulation::self().at_barrier = true;
  emulation::pause();
}

template <int COUNT>
void sync_threads() {
  __syncthreads();
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return emulation::exchange(value)[emulation::lane() ^ distance];
}

template <class T>
T __ldg(const T* source) {
  return *source;
}

template <class T>
T load_fresh(const T* source) {
  return *source;
}

inline unsigned __shfl_sync(unsigned, unsigned value, int lane) {
  return emulation::exchange(value)[lane];
}
inline unsigned atomicInc(unsigned* count, unsigned last) {
  return std::exchange(*count, *count < last ? *count + 1 : 0);
}
inline void __syncwarp() {
  emulation::exchange(0);
}
inline void __threadfence() {}
inline int with_low_four_bits(int bits, int low) {
  return bits & ~15 | low;
}
inline void compute_now(int&) {}
inline int __float_as_int(float value) {
  return std::bit_cast<int>(value);
}
inline float __int_as_float(int bits) {
  return std::bit_cast<float>(bits);
}
inline int __clz(unsigned bits) {
  return std::countl_zero(bits);
}
inline void atomicAdd(double* total, double value) {
  *total += value;
}
inline unsigned thread_index() {
  return threadIdx.x;
}
inline void wait_for_earlier_kernels() {}
inline void forget_cached_memory() {}
inline void let_next_kernel_start() {}
inline unsigned short to_half(float value) {
  return std::bit_cast<unsigned short>(_Float16(value));
}
inline float from_half(unsigned short half) {
  return std::bit_cast<_Float16>(half);
}
inline HalfPair to_half_pair(float a, float b) {
  return to_half(a) | unsigned(to_half(b)) << 16;
}
inline HalfPair add_pairs(HalfPair a, HalfPair b) {
  return to_half_pair(from_half(a) + from_half(b), from_half(a >> 16) + from_half(b >> 16));
}
inline float rsqrtf(float value) {
  return 1 / sqrtf(value);
}

template <bool SCATTERED, class Unit>
static void start_copy(Unit* target, const Unit* source, bool present) {
  assert(emulation::in_shared_memory(target));
  for (unsigned i = 0; i < sizeof(Unit) / sizeof(HalfQuad); ++i) {
    const HalfQuad value = present ? reinterpret_cast<const HalfQuad*>(source)[i] : HalfQuad{};
    emulation::self().copies.emplace_back(reinterpret_cast<HalfQuad*>(target) + i, value);
  }
  memset(target, 0xff, sizeof(Unit));
}

static void wait_for_copies() {
  for (auto [target, value] : std::exchange(emulation::self().copies, {})) {
    *target = value;
  }
}

template <bool TRANSPOSED, int COUNT>
[[gnu::noinline]] static void load_matrices(HalfPair (&to)[COUNT], const Vector* row) {
  using namespace emulation;
  assert(in_shared_memory(row));
  const Vector* rows = exchange(*row);
  for (int m = 0; m < COUNT; ++m) {
    const auto element = [&](int which) {
      const int across = lane() % 4 * 2 + which, down = lane() / 4;
      const int column = TRANSPOSED ? down : across;
      return half_of(rows[8 * m + (TRANSPOSED ? across : down)].pairs[column / 2], column % 2);
    };
    to[m] = element(0) | element(1) << 16;
  }
}

static HalfPair transposed(HalfPair matrix) {
  using namespace emulation;
  const HalfPair* column = exchange(matrix) + lane() % 4 * 8 + lane() / 8;
  return half_of(column[0], lane() / 4 % 2) | half_of(column[4], lane() / 4 % 2) << 16;
}

template <int DEPTH>
[[gnu::noinline]] static void multiply_add(Sums& sums, const HalfPair (&left)[2 * DEPTH],
                                           const HalfPair (&right)[DEPTH]) {
  using namespace emulation;
  struct Operands {
    float left[2][2 * DEPTH], right[2 * DEPTH];
  } own;
  for (int k = 0; k < 2 * DEPTH; ++k) {
    own.left[0][k] = from_half(half_of(left[k / 2 * 2], k % 2));
    own.left[1][k] = from_half(half_of(left[k / 2 * 2 + 1], k % 2));
    own.right[k] = from_half(half_of(right[k / 2], k % 2));
  }
  const Operands* lanes = exchange(own);
  for (int i = 0; i < 4; ++i) {
    const Operands* row = lanes + lane() / 4 * 4;
    const Operands* column = lanes + (lane() % 4 * 2 + i % 2) * 4;
    for (int quad = 0; quad < 4; ++quad) {
      for (int k = 0; k < 2 * DEPTH; ++k) {
        sums.values[i] += row[quad].left[i / 2][k] * column[quad].right[k];
      }
    }
  }
}

static unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) {
    const unsigned digit = selector >> 4 * i & 15;
    const unsigned byte = (digit & 4 ? high : low) >> 8 * (digit & 3) & 0xff;
    picked |= (digit & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return picked;
}
