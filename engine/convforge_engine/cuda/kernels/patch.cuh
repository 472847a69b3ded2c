// Tiles of a convolution's output, and the patches of its inputs that a block keeps for one.
//
// The output is cut into cells of Cells::height x Cells::width pixels, and a tile is
// Cells::images x Cells::rows x Cells::columns cells. A tensor-core matrix holds the same pixel
// of 8 consecutive cells, so one lane ends up with whole cells and can pool them in registers.
//
// A patch is copied to shared memory once, with its halo, and read there by every filter tap.
// Its strides (tiles.py) put any 8 consecutive cells in different banks.
#pragma once
#include <hardware.cuh>

constexpr int TILE_CELLS = Cells::images * Cells::rows * Cells::columns;

struct Pixel {
  int image;
  int row;
  int column;
};

__device__ inline Pixel tile_corner(unsigned tile) {
  const int image = tile / (Cells::tiles_down * Cells::tiles_across);
  const int row = tile / Cells::tiles_across % Cells::tiles_down;
  const int column = tile % Cells::tiles_across;
  return {image * Cells::images, row * Cells::rows * Cells::height,
          column * Cells::columns * Cells::width};
}

// Where a cell lies in its tile, counted in cells.
__device__ inline Pixel cell_position(unsigned cell) {
  return {static_cast<int>(cell / (Cells::rows * Cells::columns)),
          static_cast<int>(cell / Cells::columns % Cells::rows),
          static_cast<int>(cell % Cells::columns)};
}

// The index of a Vector in a map in device memory.
template <class Map>
__device__ inline int map_index(Pixel pixel, int group) {
  return ((pixel.image * Map::groups + group) * Map::height + pixel.row) * Map::width +
         pixel.column;
}

template <class Map>
__device__ inline bool map_holds(Pixel pixel, int group) {
  return pixel.image < Map::images && group < Map::groups &&
         static_cast<unsigned>(pixel.row) < Map::height &&
         static_cast<unsigned>(pixel.column) < Map::width;
}

// A Vector's index in a patch is the sum of these three offsets. Cells past the tile's last
// read its first.
template <class Patch>
__device__ inline int cell_offset(int cell) {
  const Pixel position = cell_position(cell < TILE_CELLS ? cell : 0);
  return position.image * Patch::image_stride + position.row * Patch::cell_row_stride +
         position.column;
}

template <class Patch>
__device__ inline int row_offset(unsigned row) {
  return row / Cells::height * Patch::cell_row_stride + row % Cells::height * Patch::row_stride;
}

template <class Patch>
__device__ inline int column_offset(unsigned column, int group) {
  return (group * Cells::width + column % Cells::width) * Patch::phase_stride +
         column / Cells::width;
}

// The channels of `gradient` whose pooling window was won by `place`; zero for the others.
__device__ inline Vector routed(Vector gradient, Places winners, unsigned place) {
#pragma unroll
  for (int quad = 0; quad < 2; ++quad) {
    // Places are below 0x80, so a byte keeps its top bit only where nothing is subtracted.
    const unsigned matches = 0x80808080u - (winners.quads[quad] ^ place * 0x01010101u);
    gradient.pairs[2 * quad] &= pick_bytes(matches, 0x9988);
    gradient.pairs[2 * quad + 1] &= pick_bytes(matches, 0xbbaa);
  }
  return gradient;
}

// Fills a patch from a map, with zeros outside the map. If Patch::pool is above 1, the map is a
// pooled gradient, which is spread to the winners' places on the way in: the unpooled gradient
// never exists in device memory. Work done between fetch and deliver hides the loads.
template <class Map, class Patch>
class PatchLoader {
 public:
  __device__ PatchLoader(const Vector* map, const Places* places) : map(map), places(places) {}

  __device__ void fetch(Vector* patch, int tile, int first_group) {
    const Pixel corner = tile_corner(tile);
    for_own_windows([&](int slot, Pixel window, int group) {
      const Pixel source{corner.image + window.image,
                         corner.row / POOL + Patch::first_window_row + window.row,
                         corner.column / POOL + Patch::first_window_column + window.column};
      const int index = map_index<Map>(source, first_group + group);
      const bool present = map_holds<Map>(source, first_group + group);
      if constexpr (POOL == 1) {
        start_copy(patch + offset(window, group), map, index, present);
      } else {
        gradients[slot] = present ? load_fresh(map + index) : Vector{};
        winners[slot] = present ? load_fresh(places + index) : Places{};
      }
    });
  }

  __device__ void deliver(Vector* patch) const {
    if constexpr (POOL > 1) {
      for_own_windows([&](int slot, Pixel window, int group) {
#pragma unroll
        for (int place = 0; place < POOL * POOL; ++place) {
          const Pixel pixel{window.image, window.row * POOL + place / POOL - Patch::row_skew,
                            window.column * POOL + place % POOL - Patch::column_skew};
          if (static_cast<unsigned>(pixel.row) < Patch::rows &&
              static_cast<unsigned>(pixel.column) < Patch::columns) {
            patch[offset(pixel, group)] = routed(gradients[slot], winners[slot], place);
          }
        }
      });
    }
  }

 private:
  static constexpr int POOL = Patch::pool;
  static constexpr int PLANE = Patch::window_rows * Patch::window_columns;
  static constexpr int WINDOWS = Cells::images * Patch::groups * PLANE;
  static constexpr int SLOTS = divide_up(WINDOWS, Block::threads);

  __device__ static int offset(Pixel pixel, int group) {
    return pixel.image * Patch::image_stride + row_offset<Patch>(pixel.row) +
           column_offset<Patch>(pixel.column, group);
  }

  template <class Visit>
  __device__ static void for_own_windows(Visit visit) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const unsigned i = slot * Block::threads + thread_index();
      if (i >= WINDOWS) break;
      const int image = i / (Patch::groups * PLANE);
      const int row = i % PLANE / Patch::window_columns;
      const int column = i % Patch::window_columns;
      visit(slot, Pixel{image, row, column}, i / PLANE % Patch::groups);
    }
  }

  const Vector* map;
  const Places* places;
  Vector gradients[POOL > 1 ? SLOTS : 1];
  Places winners[POOL > 1 ? SLOTS : 1];
};
