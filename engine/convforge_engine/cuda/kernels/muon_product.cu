// result = Product::scale * left * right' + Product::added * right, for every layer at once.
//
// A Newton-Schulz round is three of these, on the direction X: A = X X', B = c A A' + b A, and
// X = B X + a X, where `right` is not transposed. The last of all also moves the filters.
//
// A team of Product::team warps shares out the depth of one tile, of Product::tile_rows x
// Product::tile_columns matrices.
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

// A tile's operands, for 16 of depth.
struct Slab {
  HalfPair rows[ROWS][4];
  HalfPair columns[COLUMNS][2];

  __device__ void load(Tile tile, const HalfPair* left, const HalfPair* right, int depth) {
#pragma unroll
    for (int i = 0; i < 4 * ROWS; ++i) {
      rows[i / 4][i % 4] = tile.left.read(left, tile.row + i / 4 * 2 + i % 2, depth + i / 2 % 2);
    }
#pragma unroll
    for (int i = 0; i < 2 * COLUMNS; ++i) {
      const int column = tile.column + i / 2;
      columns[i / 2][i % 2] = Product::square ? tile.right.read(right, column, depth + i % 2)
                                              : tile.right.read(right, depth + i % 2, column);
    }
  }

  __device__ void add_to(Sums (&sums)[COLUMNS][ROWS]) {
#pragma unroll
    for (int i = 0; !Product::square && i < 2 * COLUMNS; ++i) {
      columns[i / 2][i % 2] = transposed(columns[i / 2][i % 2]);
    }
#pragma unroll
    for (int i = 0; i < COLUMNS * ROWS; ++i) {
      multiply_add(sums[i / ROWS][i % ROWS], rows[i % ROWS], columns[i / ROWS]);
    }
  }
};

// Loads many slabs at once, since waiting for them takes far longer than multiplying.
__device__ inline void multiply_tile(Sums (&sums)[COLUMNS][ROWS], Tile tile, const HalfPair* left,
                                     const HalfPair* right) {
  constexpr int STRIDE = 2 * Product::team;
  const int rank = thread_index() / 32 % Product::team;
#pragma unroll 1
  for (int depth = 2 * rank; depth < tile.left.columns; depth += Product::slabs * STRIDE) {
    Slab slabs[Product::slabs];
#pragma unroll
    for (int i = 0; i < Product::slabs; ++i) {
      slabs[i].load(tile, left, right, depth + i * STRIDE);
    }
#pragma unroll
    for (int i = 0; i < Product::slabs; ++i) {
      slabs[i].add_to(sums);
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
  const float rate = step->learning_rate;
  follow_earlier_kernels();
  if (tile.column >= output.columns) return;
  const float shrink = Product::moves_filters ? layer.length / lengths(squares).y : 0.f;
  Sums sums[COLUMNS][ROWS] = {};
  multiply_tile(sums, tile, left, right);

  finish_as_team<Product::team, WARPS>(sums, shared_memory, [&](int turn, Sums(&totals)[ROWS]) {
    const int column = tile.column + turn * Product::team + thread_index() / 32 % Product::team;
    HalfPair added[2 * ROWS];
    float2 filters[2 * ROWS];
#pragma unroll
    for (int i = 0; i < 2 * ROWS; ++i) {
      const bool moved = Product::moves_filters && output.holds(tile.row + i, column);
      added[i] = Product::added != 0 ? output.read(right, tile.row + i, column) : 0;
      filters[i] = moved ? __ldg(parameters + output.index(tile.row + i, column)) : float2{};
    }
#pragma unroll
    for (int i = 0; i < 2 * ROWS; ++i) {
      const int index = output.index(tile.row + i, column);
      const float* pair = totals[i / 2].values + i % 2 * 2;
      float2 values = {Product::scale * pair[0] + Product::added * from_half(added[i]),
                       Product::scale * pair[1] + Product::added * from_half(added[i] >> 16)};
      if constexpr (Product::moves_filters) {
        values = {shrink * filters[i].x - rate * values.x, shrink * filters[i].y - rate * values.y};
      }
      if (!output.holds(tile.row + i, column)) continue;
      if constexpr (Product::moves_filters) parameters[index] = values;
      result[index] = to_half_pair(values.x, values.y);
    }
  });
}
