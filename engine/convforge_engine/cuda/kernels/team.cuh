// Adds up the sums of a team: warps that work on the same outputs and share out the depth.
#pragma once
#include <hardware.cuh>

// Calls finish(unit, totals) once for each unit, in one of the team's warps. The order of the
// additions is fixed. `scratch` may overlap what the block has just been reading.
template <int TEAM_SIZE, int UNITS, int COUNT, class Finish>
__device__ inline void finish_as_team(Sums (&sums)[UNITS][COUNT], Vector* scratch, Finish finish) {
  if constexpr (TEAM_SIZE == 1) {
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      finish(unit, sums[unit]);
    }
  } else {
    const int warp = thread_index() / 32;
    const int rank = warp % TEAM_SIZE;
    using Share = Sums[UNITS][COUNT][32];
    Share* team = reinterpret_cast<Share*>(scratch) + (warp - rank);
    const int lane = thread_index() % 32;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < UNITS * COUNT; ++i) {
      team[rank][i / COUNT][i % COUNT][lane] = sums[i / COUNT][i % COUNT];
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < divide_up(UNITS, TEAM_SIZE); ++turn) {
      const int unit = turn * TEAM_SIZE + rank;
      if (unit >= UNITS) break;
      Sums totals[COUNT] = {};
#pragma unroll
      for (int i = 0; i < COUNT * TEAM_SIZE; ++i) {
        const Sums part = team[i / COUNT][unit][i % COUNT][lane];
#pragma unroll
        for (int value = 0; value < 4; ++value) {
          totals[i % COUNT].values[value] += part.values[value];
        }
      }
      finish(unit, totals);
    }
  }
}
