// Adds up the sums of warps, or of blocks, that work on the same outputs and share out the depth.
#pragma once
#include <hardware.cuh>

// The warp of rank r finishes units r, r + TEAM_SIZE, and so on: it calls finish(turn, totals) for
// each in turn. Only the block's first WARPS warps have sums. The order of the additions is fixed.
// `scratch` may overlap what the block has just been reading.
template <int TEAM_SIZE, int WARPS, int UNITS, int COUNT, class Finish>
__device__ inline void finish_as_team(Sums (&sums)[UNITS][COUNT], Vector* scratch, Finish finish) {
  const int warp = thread_index() / 32;
  if constexpr (TEAM_SIZE == 1) {
    if (warp >= WARPS) return;
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      finish(unit, sums[unit]);
    }
  } else {
    const int rank = warp % TEAM_SIZE;
    using Share = Sums[UNITS][COUNT][32];
    Share* team = reinterpret_cast<Share*>(scratch) + (warp - rank);
    const int lane = thread_index() % 32;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < UNITS * COUNT; ++i) {
      if (warp < WARPS) team[rank][i / COUNT][i % COUNT][lane] = sums[i / COUNT][i % COUNT];
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < divide_up(UNITS, TEAM_SIZE); ++turn) {
      const int unit = turn * TEAM_SIZE + rank;
      if (unit >= UNITS || warp >= WARPS) break;
      Sums totals[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT * TEAM_SIZE; ++i) {
        const Sums part = team[i / COUNT][unit][i % COUNT][lane];
        totals[i % COUNT] = i < COUNT ? part : totals[i % COUNT] + part;
      }
      finish(turn, totals);
    }
  }
}

// Each of BLOCKS warps, one in each block of a team, leaves its part in `parts`. The last to
// arrive gets true and the totals, added in a fixed order. Nobody waits for anybody.
template <int BLOCKS, int COUNT>
__device__ inline bool last_to_arrive(Sums (&totals)[COUNT], int rank, Sums* parts,
                                      unsigned* arrivals) {
  const int lane = thread_index() % 32;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    parts[(rank * COUNT + i) * 32 + lane] = totals[i];
  }
  __threadfence();
  __syncwarp();
  const unsigned earlier = lane == 0 ? atomicInc(arrivals, BLOCKS - 1) : 0;  // wraps round to zero
  if (__shfl_sync(0xffffffffu, earlier, 0) < BLOCKS - 1) return false;
  __threadfence();
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    totals[i] = {};
#pragma unroll 16
    for (int block = 0; block < BLOCKS; ++block) {
      totals[i] = totals[i] + load_fresh(parts + (block * COUNT + i) * 32 + lane);
    }
  }
  return true;
}
