// Muon's steps after update.cu has left each layer's direction: muon_scale.cu brings it to length
// one, and muon_product.cu makes its rows nearly orthogonal, then moves the filters along it.
//
// Block (x, y) works on layer y. Its filters are a matrix made of 8x8 matrices (weights.cuh), and
// so are the products.
#pragma once
#include <ordering.cuh>

// Made by muon.py. All but `first` and `length` count 8x8 matrices.
struct Filters {
  int first;       // parameter, in Quads
  int first_gram;  // of the square products
  int rows;
  int columns;
  float length;  // that the filters are brought back to before each step
};

constexpr int SQUARE_PARTS = 32;  // for each layer

// The lengths of a layer's direction and of its filters.
__device__ inline float2 lengths(const float2* squares) {
  float2 sums = squares[blockIdx.y * SQUARE_PARTS + thread_index() % 32];
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    sums.x += __shfl_xor_sync(0xffffffffu, sums.x, distance);
    sums.y += __shfl_xor_sync(0xffffffffu, sums.y, distance);
  }
  return {sqrtf(sums.x), sqrtf(sums.y)};
}
