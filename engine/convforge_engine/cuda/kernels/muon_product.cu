// result = Product::scale * left * right' + Product::added * right, for every layer at once.
//
// A Newton-Schulz round is three of these, on the direction X: A = X X', B = c A A' + b A, and
// X = B X + a X, where `right` is not transposed. The last of all also moves the filters.
//
// A team of Product::team warps shares out the depth of one tile, of 2 ROWS x COLUMNS matrices.
// The operands are small and in the cache, so they go straight to registers.
#include <muon.cuh>
#include <team.cuh>

constexpr int ROWS = Product::tile_rows / 2;
constexpr int COLUMNS = Product::tile_columns;
constexpr int WARPS = Block::threads / 32;

// In matrices. Each lane has its own pair of every matrix, as load_matrices would leave it.
struct Operand {
  int first;  // pair
  int rows;
  int columns;

  __device__ static Operand of(Filters layer, bool square) {
    const int lane = thread_index() % 32;
    if (square) return {32 * layer.first_gram + lane, layer.rows, layer.rows};
    return {2 * layer.first + lane, layer.rows, layer.columns};
  }

  __device__ bool holds(int row, int column) const { return row < rows && column < columns; }
  __device__ int index(int row, int column) const { return first + 32 * (row * columns + column); }
  __device__ HalfPair read(const HalfPair* from, int row, int column) const {
    return holds(row, column) ? __ldg(from + index(row, column)) : 0;
  }
};

struct Tile {
  int row;
  int column;
  Operand left;
  Operand right;
};

__device__ inline void multiply_tile(Sums (&sums)[COLUMNS][ROWS], Tile tile, const HalfPair* left,
                                     const HalfPair* right) {
  const int rank = thread_index() / 32 % Product::team;
#pragma unroll 4
  for (int depth = 2 * rank; depth < tile.left.columns; depth += 2 * Product::team) {
    HalfPair rows[ROWS][4];
#pragma unroll
    for (int i = 0; i < 4 * ROWS; ++i) {
      rows[i / 4][i % 4] = tile.left.read(left, tile.row + i / 4 * 2 + i % 2, depth + i / 2 % 2);
    }
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      HalfPair other[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        other[i] = Product::square
                       ? tile.right.read(right, tile.column + column, depth + i)
                       : transposed(tile.right.read(right, depth + i, tile.column + column));
      }
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        multiply_add(sums[column][row], rows[row], other);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(Block::threads)
    muon_product(const Step* step, const Filters* layers, const HalfPair* left,
                 const HalfPair* right, HalfPair* result, const float2* squares,
                 float2* parameters) {
  const Filters layer = layers[blockIdx.y];
  const Operand output = Operand::of(layer, Product::square);
  const int tiles_down = divide_up(layer.rows, 2 * ROWS);
  const int own = (blockIdx.x * WARPS + thread_index() / 32) / Product::team;
  const Tile tile = {own % tiles_down * 2 * ROWS, own / tiles_down * COLUMNS,
                     Operand::of(layer, Product::square_left),
                     Operand::of(layer, Product::square && Product::square_left)};
  follow_earlier_kernels();
  if (tile.column >= output.columns) return;
  const float shrink = Product::moves_filters ? layer.length / lengths(squares).y : 0.f;
  Sums sums[COLUMNS][ROWS] = {};
  multiply_tile(sums, tile, left, right);

  finish_as_team<Product::team, WARPS>(sums, shared_memory, [&](int turn, Sums(&totals)[ROWS]) {
    const int column = tile.column + turn * Product::team + thread_index() / 32 % Product::team;
#pragma unroll
    for (int i = 0; i < 2 * ROWS; ++i) {
      if (!output.holds(tile.row + i, column)) continue;
      const int index = output.index(tile.row + i, column);
      const HalfPair added = Product::added != 0 ? __ldg(right + index) : 0;
      const float* pair = totals[i / 2].values + i % 2 * 2;
      float2 values = {Product::scale * pair[0] + Product::added * from_half(added),
                       Product::scale * pair[1] + Product::added * from_half(added >> 16)};
      if constexpr (Product::moves_filters) {
        const float2 filters = __ldg(parameters + index);
        values = {shrink * filters.x - step->learning_rate * values.x,
                  shrink * filters.y - step->learning_rate * values.y};
        parameters[index] = values;
      }
      result[index] = to_half_pair(values.x, values.y);
    }
  });
}
