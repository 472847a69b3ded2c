// Tiles of a convolution's output, and the patches of its inputs that a block keeps for one.
//
// The output is cut into cells of Cells::height x Cells::width pixels, and a tile is
// Cells::images x Cells::rows x Cells::columns cells. A tensor-core matrix holds the same pixel
// of 8 consecutive cells, so one lane ends up with whole cells and can pool them in registers.
//
// A patch is copied to shared memory once, with its halo, and read there by every filter tap.
// Its strides (tiles.py) put any 8 consecutive cells in different banks.
#pragma once
#include <box.cuh>

struct Pixel {
  int image;
  int row;
  int column;
};

template <class Cells>
__device__ inline Pixel tile_corner(unsigned tile) {
  __builtin_assume(tile < Cells::tiles);
  const int image = tile / (Cells::tiles_down * Cells::tiles_across);
  const int row = tile / Cells::tiles_across % Cells::tiles_down;
  const int column = tile % Cells::tiles_across;
  return {image * Cells::images, row * Cells::rows * Cells::height,
          column * Cells::columns * Cells::width};
}

// Where a cell lies in its tile, counted in cells.
template <class Cells>
__device__ inline Pixel cell_position(unsigned cell) {
  return {static_cast<int>(cell / (Cells::rows * Cells::columns)),
          static_cast<int>(cell / Cells::columns % Cells::rows),
          static_cast<int>(cell % Cells::columns)};
}

// The index of a Vector in a map in device memory or, in a colour batch, of its first half.
template <class Map>
__device__ inline int map_index(Pixel pixel, int group) {
  if constexpr (Map::fold > 0) {
    const int row = pixel.image * Map::height + pixel.row;
    return row * (Map::width + Map::fold - 1) + pixel.column + 2 * group;
  }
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
template <class Cells, class Patch>
__device__ inline int cell_offset(unsigned cell) {
  const Pixel position = cell_position<Cells>(cell < Cells::count ? cell : 0);
  return position.image * Patch::image_stride + position.row * Patch::cell_row_stride +
         position.column;
}

template <class Patch>
__device__ inline int row_offset(unsigned row) {
  return row / Patch::cell_height * Patch::cell_row_stride +
         row % Patch::cell_height * Patch::row_stride;
}

template <class Patch>
__device__ inline int column_offset(unsigned column, int group) {
  return (group * Patch::cell_width + column % Patch::cell_width) * Patch::phase_stride +
         column / Patch::cell_width;
}

// The channels of `gradient` whose pooling window was won by `place`; zero for the others.
__device__ inline Vector routed(Vector gradient, Places winners, int place) {
#pragma unroll
  for (int quad = 0; quad < 2; ++quad) {
    // Codes are below 0x80, so a byte keeps its top bit only where nothing is subtracted.
    const unsigned matches = 0x80808080u - (winners.quads[quad] ^ place_code(place) * 0x01010101u);
    gradient.pairs[2 * quad] &= pick_bytes(matches, 0, 0x9988);
    gradient.pairs[2 * quad + 1] &= pick_bytes(matches, 0, 0xbbaa);
  }
  return gradient;
}

// Fills a patch from a map, with zeros outside the map. If Patch::pool is above 1, the map is a
// pooled gradient, which is spread to the winners' places on the way in: the unpooled gradient
// never exists in device memory. Work done between fetch and deliver hides the loads.
//
// Box is the patch's images, groups, and rows and columns of pooling windows.
template <class Cells, class Map, class Patch, class Box>
class PatchLoader {
 public:
  __device__ PatchLoader(const Vector* map, const Places* places) : map(map), places(places) {
    const Point own = walk.own;
#pragma unroll
    for (int i = 0; i < Walk<Box>::TURNS_C * POOL; ++i) {
      const int row = patch_row(i / POOL * Box::threads_c, i % POOL);
      row_offsets[i] = own.a * Patch::image_stride + row_offset<Patch>(row);
      compute_now(row_offsets[i]);
    }
#pragma unroll
    for (int i = 0; i < Walk<Box>::TURNS_D * POOL; ++i) {
      column_offsets[i] =
          column_offset<Patch>(patch_column(i / POOL * Box::threads_d, i % POOL), own.b);
      compute_now(column_offsets[i]);
    }
  }

  // Touches no memory, so it can be done before waiting for earlier kernels.
  __device__ void aim(int tile, int first_group) {
    const Pixel corner = tile_corner<Cells>(tile);
    pixel = {corner.image + walk.own.a, corner.row / POOL + Patch::first_window_row + walk.own.c,
             corner.column / POOL + Patch::first_window_column + walk.own.d};
    group = first_group + walk.own.b;
    index = map_index<Map>(pixel, group);
    compute_now(index);
  }

  __device__ void fetch(Vector* patch) {
    walk.each([&](int turn, Point step) {
      const int distance = map_index<Map>({step.a, step.c, step.d}, step.b);
      const bool present = map_holds<Map>(
          {pixel.image + step.a, pixel.row + step.c, pixel.column + step.d}, group + step.b);
      if constexpr (Map::fold > 0) {
        HalfQuad* target = reinterpret_cast<HalfQuad*>(patch + offset(step, 0, 0));
        const HalfQuad* source = reinterpret_cast<const HalfQuad*>(map) + index + distance;
        start_copy<true>(target, source, present);
        start_copy<true>(target + 1, source + 1, present && group + step.b < Map::fold / 2);
      } else if constexpr (POOL == 1) {
        start_copy<true>(patch + offset(step, 0, 0), map + index + distance, present);
      } else {
        gradients[turn] = present ? load_fresh(map + index + distance) : Vector{};
        winners[turn] = present ? load_fresh(places + index + distance) : Places{};
      }
    });
  }

  __device__ void deliver(Vector* patch) const {
    if constexpr (POOL > 1) {
      walk.each([&](int turn, Point step) {
#pragma unroll
        for (int place = 0; place < POOL * POOL; ++place) {
          const int row = place / POOL;
          const int column = place % POOL;
          if (patch_row(step.c, row) < Patch::rows &&
              patch_column(step.d, column) < Patch::columns) {
            patch[offset(step, row, column)] = routed(gradients[turn], winners[turn], place);
          }
        }
      });
    }
  }

 private:
  static constexpr int POOL = Patch::pool;
  static constexpr int HELD = POOL > 1 ? Walk<Box>::TURNS : 1;

  // A patch may start partway into a window; the pixels before it wrap round to large numbers.
  __device__ unsigned patch_row(int step, int row) const {
    return (walk.own.c + step) * POOL + row - Patch::row_skew;
  }
  __device__ unsigned patch_column(int step, int column) const {
    return (walk.own.d + step) * POOL + column - Patch::column_skew;
  }

  // Of the pixel that lies `row` and `column` into one of this thread's windows.
  __device__ int offset(Point step, int row, int column) const {
    return row_offsets[step.c / Box::threads_c * POOL + row] +
           column_offsets[step.d / Box::threads_d * POOL + column] +
           (step.a * Patch::image_stride + column_offset<Patch>(0, step.b));
  }

  const Vector* map;
  const Places* places;
  const Walk<Box> walk;
  int row_offsets[Walk<Box>::TURNS_C * POOL];
  int column_offsets[Walk<Box>::TURNS_D * POOL];
  Pixel pixel;
  int group;
  int index;
  Vector gradients[HELD];
  Places winners[HELD];
};
