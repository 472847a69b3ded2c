// A batch norm needs two sums over the whole batch for each channel. Each block leaves its part
// in a table, [group][worker], and every block of the next kernel adds the parts in a fixed order.
#pragma once
#include <hardware.cuh>

// For each channel of a group, two sums side by side: of the raw values and of their squares, or
// going backward, of the gradients at the norm's output and of their products with the raw values.
struct Moments {
  Sums quads[4];
};

// What a batch norm did to a channel in the forward pass: it gave value * gain + shift.
struct alignas(16) ChannelNorm {
  float gain;
  float shift;
  float mean;
  float inverse_deviation;
};

// Adds `values` across the lanes that differ only in their top bits, and deals the totals out:
// lane l ends with total l / (32 / COUNT). Each exchange halves what a lane is left with.
template <int COUNT>
__device__ inline float dealt_total(float (&values)[COUNT]) {
#pragma unroll
  for (int kept = COUNT / 2; kept > 0; kept /= 2) {
    const int distance = kept * 32 / COUNT;
    const bool upper = thread_index() & distance;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i) {
      if (i >= kept) break;
      const float sent = upper ? values[i] : values[i + kept];
      values[i] = upper ? values[i + kept] : values[i];
      values[i] += __shfl_xor_sync(0xffffffffu, sent, distance);
    }
  }
  return values[0];
}

// The moments of what a convolution's WARPS warps store, each for TILES tiles of 16 channels.
template <int WARPS, int TILES>
class Tally {
 public:
  __device__ Tally(Vector* scratch, unsigned warp)
      : rows(reinterpret_cast<float*>(scratch)), warp(warp) {}

  __device__ void clear() {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      own(tile) = 0.f;
    }
  }

  // Two channels of one pixel, in the first or second group of a tile: adds up the values, and
  // their products with the factors.
  __device__ void add(int half, HalfPair values, HalfPair factors) {
#pragma unroll
    for (int channel = 0; channel < 2; ++channel) {
      const float value = from_half(values >> 16 * channel);
      sums[4 * half + 2 * channel] += value;
      sums[4 * half + 2 * channel + 1] += value * from_half(factors >> 16 * channel);
    }
  }

  // Books what was added since the last fold to this tile.
  __device__ void fold(int tile) {
    own(tile) += dealt_total(sums);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[i] = 0.f;
    }
  }

  // The warps form SETS sets of neighbours, each with its own channels.
  template <int SETS, int STRIDE>
  __device__ void store(Moments* table, int live_groups) const {
    sync_threads<32 * WARPS>();
    for (int i = 32 * warp + thread_index() % 32; i < SETS * ROW; i += 32 * WARPS) {
      float total = 0.f;
#pragma unroll
      for (int member = 0; member < WARPS / SETS; ++member) {
        total += rows[(i / ROW * (WARPS / SETS) + member) * ROW + i % ROW];
      }
      if (i / 16 < live_groups) reinterpret_cast<float*>(table + i / 16 * STRIDE)[i % 16] = total;
    }
  }

 private:
  static constexpr int ROW = 32 * TILES;

  __device__ float& own(int tile) const {
    const int lane = thread_index() % 32;
    return rows[warp * ROW + 32 * tile + lane / 16 * 16 + lane % 4 * 4 + lane / 4 % 4];
  }

  float* const rows;
  const unsigned warp;
  float sums[8] = {};
};

// Adds up one Moments from each thread of the block. Thread c of the first 8 gets channel c's.
__device__ inline float2 block_total(float (&values)[16], float* scratch) {
  float total = dealt_total(values);
  total += __shfl_xor_sync(0xffffffffu, total, 1);
  if (thread_index() % 2 == 0) scratch[thread_index() / 2] = total;
  __syncthreads();
  float2 totals{};
#pragma unroll
  for (int warp = 0; thread_index() < 8 && warp < Block::threads / 32; ++warp) {
    totals.x += scratch[16 * warp + 2 * thread_index()];
    totals.y += scratch[16 * warp + 2 * thread_index() + 1];
  }
  return totals;
}

// The block_total of one group's row of a table.
template <int PARTS>
__device__ inline float2 table_total(const Moments* row, float* scratch) {
  float values[16] = {};
#pragma unroll
  for (int first = 0; first < PARTS; first += Block::threads) {
    if (first + thread_index() >= PARTS) break;
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) {
      const Sums part = load_fresh(&row[first + thread_index()].quads[quad]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[4 * quad + i] += part.values[i];
      }
    }
  }
  return block_total(values, scratch);
}
