// Goes once through maps of the same shape, for kernels that have constants for each channel.
//
// Block (worker, group) takes turns with the group's other workers, from image to image. If
// Planes::backward it starts with the last image, which the kernel before has left in the cache.
#pragma once
#include <channels.cuh>
#include <moments.cuh>

struct NormScratch {
  ChannelNorm channels[8];
  float2 extras[8];
  float totals[Block::threads / 2];
};
static_assert(sizeof(NormScratch) <= Block::shared_bytes);

template <int MAPS>
class PlaneReader {
 public:
  static constexpr int PLANE = Output::height * Output::width;
  static constexpr int PIXELS = Output::images * PLANE;

  const int worker = blockIdx.x / Output::groups;
  const int group = blockIdx.x % Output::groups;

  // Starts the first loads, so that other work before `each` hides them.
  __device__ PlaneReader(const Vector* first, const Vector* second) : maps{first, second} {
    fetch(0);
  }

  // Calls visit(index, image, channels of each map) for each of this thread's Vectors.
  template <class Visit>
  __device__ void each(Visit visit) {
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      if (round > 0) fetch(round);
#pragma unroll
      for (int turn = 0; turn < Planes::turns; ++turn) {
        const unsigned own = pixel(round, turn);
        if (own >= PIXELS) continue;
        visit(index(own), own / PLANE, Channels::of(held[turn][0]),
              Channels::of(held[turn][MAPS - 1]));
      }
    }
  }

 private:
  static constexpr int RUN = Planes::turns * Block::threads;
  static constexpr int ROUNDS = divide_up(PIXELS, RUN* Planes::workers);

  __device__ unsigned pixel(int round, int turn) const {
    const int run = (Planes::backward ? ROUNDS - 1 - round : round) * Planes::workers + worker;
    return run * RUN + turn * Block::threads + thread_index();
  }

  __device__ int index(unsigned pixel) const {
    return pixel + (pixel / PLANE * (Output::groups - 1) + group) * PLANE;
  }

  __device__ void fetch(int round) {
#pragma unroll
    for (int i = 0; i < Planes::turns * MAPS; ++i) {
      const unsigned own = pixel(round, i / MAPS);
      if (own < PIXELS) held[i / MAPS][i % MAPS] = load_fresh(maps[i % MAPS] + index(own));
    }
  }

  const Vector* const maps[2];
  Vector held[Planes::turns][MAPS];
};
