// Reduces each channel of a map to its maximum or mean, or takes a gradient back through that.
//
// Pool::lanes neighbouring lanes share one group of one image. Going backward they find each
// maximum again, and the first pixel that has it gets the gradient.
#include <channels.cuh>
#include <ordering.cuh>

constexpr int PLANE = Input::height * Input::width;

struct Pooled {
  float value;
  int pixel;

  __device__ void take(Pooled other) {
    if constexpr (!Pool::max) {
      value += other.value;
    } else if (other.value > value || (other.value == value && other.pixel < pixel)) {
      *this = other;
    }
  }
};

__device__ inline void pool_plane(Pooled (&pooled)[8], const Vector* plane, int rank) {
  static_assert(Pool::lanes <= PLANE);
#pragma unroll 4
  for (int pixel = rank; pixel < PLANE; pixel += Pool::lanes) {
    const Channels channels = Channels::of(load_fresh(plane + pixel));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (pixel == rank) pooled[i] = {channels.values[i], pixel};
      if (pixel != rank) pooled[i].take({channels.values[i], pixel});
    }
  }
#pragma unroll
  for (int distance = 1; distance < Pool::lanes; distance *= 2) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Pooled& own = pooled[i];
      own.take({__shfl_xor_sync(0xffffffffu, own.value, distance),
                __shfl_xor_sync(0xffffffffu, own.pixel, distance)});
    }
  }
}

// `pooled` has a Vector for each plane: the result, or going backward the gradient there.
extern "C" __global__ void __launch_bounds__(Block::threads)
    global_pool(const Vector* map, Vector* pooled, Vector* gradient) {
  constexpr int PLANES = Input::images * Input::groups;
  constexpr float SHARE = Pool::max ? 1.f : 1.f / PLANE;
  const int plane = (blockIdx.x * Block::threads + thread_index()) / Pool::lanes;
  const int rank = thread_index() % Pool::lanes;
  follow_earlier_kernels();
  Pooled found[8] = {};
  if constexpr (Pool::max || !Pool::backward) {
    pool_plane(found, map + min(plane, PLANES - 1) * PLANE, rank);
  }
  if (plane >= PLANES) return;
  Channels result;
  if constexpr (Pool::backward) {
    const Channels incoming = Channels::of(pooled[plane]);
    for (int pixel = rank; pixel < PLANE; pixel += Pool::lanes) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        result.values[i] = !Pool::max || found[i].pixel == pixel ? SHARE * incoming.values[i] : 0.f;
      }
      gradient[plane * PLANE + pixel] = result.rounded();
    }
  } else if (rank == 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      result.values[i] = SHARE * found[i].value;
    }
    pooled[plane] = result.rounded();
  }
}
