// Copies part of a matrix to shared memory, such as some filters' weights for some channels.
#pragma once
#include <hardware.cuh>

// The source is [Source::rows][Source::taps][Source::groups] Vectors. The copy is
// [Part::rows][Source::taps][Part::groups], with zeros past the source's edges. Its rows lie
// Part::row_stride apart, an odd number, so that any 8 of them are in different banks.
template <class Source, class Part>
__device__ inline void start_matrix_copy(Vector* target, const Vector* source, int first_row,
                                         int first_group) {
  constexpr int ROW = Source::taps * Part::groups;
#pragma unroll 4
  for (unsigned i = thread_index(); i < Part::rows * ROW; i += Block::threads) {
    const int row = first_row + i / ROW;
    const int tap = i % ROW / Part::groups;
    const int group = first_group + i % Part::groups;
    start_copy(target + i / ROW * Part::row_stride + i % ROW, source,
               (row * Source::taps + tap) * Source::groups + group,
               row < Source::rows && group < Source::groups);
  }
}
