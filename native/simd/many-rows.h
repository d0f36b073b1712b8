// Products of many rows, as in a prompt. These are bound by the dot products, so a chunk of the
// weights is unpacked once, into a panel in the L1 cache, and then serves every row.
#pragma once

#include "weights.h"

enum { PANEL_VECTORS = PANEL_COLUMNS / LANES };

typedef struct {
  /** For each step of four values of the depth, the levels of all columns. */
  Words levels[CHUNK / 4][PANEL_VECTORS];
  Scales scales[PANEL_VECTORS][SCALE_GROUPS];
} Panel;

/** Puts two steps of a vector into a panel. The first is an even one. */
INLINE void set_steps(Panel *panel, size_t step, size_t vector, Words two[2]) {
#ifdef HAS_OWN_PANEL_ORDER
  order_steps(two);
#endif
  panel->levels[step][vector] = two[0];
  panel->levels[step + 1][vector] = two[1];
}

/** Fills a panel with the chunk that starts at `start`. The last chunk's scales are still in it. */
INLINE void unpack_panel(const Product *product, size_t bits, size_t start, Panel *panel) {
  const Linear *linear = product->linear;
  const Matrix *matrix = product->columns.matrix;
  const size_t parts = 8 / bits, groups = groups_of(linear), group = start / linear->group_size;
  const Array levels = array_of(linear, matrix->levels, groups * linear->group_size / parts);
  const size_t bytes = least(CHUNK / parts, levels.stride - start / parts);
  const size_t vectors = divide_up(product->columns.count, TILE_VECTORS * LANES) * TILE_VECTORS;
  for (size_t vector = 0; vector < vectors; vector++) {
    size_t column = product->columns.first + vector * LANES;
    if (group % SCALE_GROUPS == 0)
      unpack_scales(linear, matrix, bits, column, group, groups, panel->scales[vector]);
    for (size_t offset = 0; offset < bytes; offset += UNIT_BYTES) {
      Words words[UNIT_WORDS];
      read_unit(levels, column, start / parts + offset, words);
      UNROLL for (size_t step = 0; step < UNIT_WORDS * parts; step += 2) {
        Words two[2] = {part_of(words[step / parts], bits, step % parts),
                        part_of(words[(step + 1) / parts], bits, (step + 1) % parts)};
        set_steps(panel, offset / 4 * parts + step, vector, two);
      }
    }
  }
}

/** A few rows times a few vectors of a panel, whose dot products all fit in registers. */
typedef struct {
  const Words (*levels)[PANEL_VECTORS];
  const Scales (*scales)[SCALE_GROUPS];
  size_t vector, first_group, groups, group_steps, all_rows;
  bool with_offsets;
  const int8_t *x;
  const RoundedGroup *x_groups;
  Sums *sums;
} Tile;

#ifndef HAS_OWN_DOT_TILE
/** Adds `steps` steps to a tile's dot products. `levels` has PANEL_VECTORS vectors for each step.
 */
INLINE void dot_tile(Ints dots[TILE_ROWS][TILE_VECTORS], size_t rows, const Words *levels,
                     size_t bits, const int8_t *x, size_t steps, size_t run_steps) {
  const bool is_narrow = HAS_NARROW_SUMS && bits < 8;
  _Pragma("clang loop unroll(disable)") do {
    Ints narrow[TILE_ROWS][TILE_VECTORS] = {0};
    UNROLL for (size_t step = 0; step < run_steps; step++, levels += PANEL_VECTORS, x += 4) {
      UNROLL for (size_t row = 0; row < rows; row++) {
        UNROLL for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
          Ints *sum = is_narrow ? &narrow[row][vector] : &dots[row][vector];
          *sum = dot(*sum, levels[vector], bits, x + row * CHUNK);
        }
      }
    }
    UNROLL for (size_t row = 0; row < rows; row++) {
      UNROLL for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
        if (is_narrow) dots[row][vector] += widen(narrow[row][vector]);
      }
    }
  }
  while (steps -= run_steps);
}
#endif

INLINE void add_tile(const Tile *tile, size_t group, size_t rows, bool with_offsets,
                     Ints dots[TILE_ROWS][TILE_VECTORS], const RoundedGroup *x_groups) {
  UNROLL for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
    Scales scales = tile->scales[tile->vector + vector][tile->first_group + group];
    UNROLL for (size_t row = 0; row < rows; row++) {
      float *sums = tile->sums[row] + (tile->vector + vector) * LANES;
      Ints own = dots[row][vector];
      STORE(sums, add_group(LOAD(Floats, sums), own, &scales, with_offsets, &x_groups[row]));
    }
  }
}

/** `group_steps` is the tile's. Where it is a constant, the dot products need not wait in memory.
 */
INLINE void multiply_tile(const Tile *given, size_t rows, size_t bits, size_t run_steps,
                          size_t group_steps) {
  const Tile tile = *given;
  for (size_t group = 0; group < tile.groups; group++) {
    const RoundedGroup *x_groups = tile.x_groups + group * tile.all_rows;
    size_t step = group * group_steps;
    Ints dots[TILE_ROWS][TILE_VECTORS];
    UNROLL for (size_t row = 0; row < rows; row++) {
      UNROLL for (size_t vector = 0; vector < TILE_VECTORS; vector++) dots[row][vector] =
          x_groups[row].start;
    }
    dot_tile(dots, rows, &tile.levels[step][tile.vector], bits, tile.x + 4 * step, group_steps,
             run_steps);
    if (tile.with_offsets)
      add_tile(&tile, group, rows, true, dots, x_groups);
    else
      add_tile(&tile, group, rows, false, dots, x_groups);
  }
}

/** How many of a group's steps can be summed in 16 bits. */
INLINE size_t narrow_steps(size_t bits, size_t group_steps) {
  return least(bits <= 4 ? 8 : bits == 5 ? 4 : 2, group_steps);
}

/** Levels of 5 or 6 bits leave narrow sums so often that both kinds of sum must fit in registers.
 */
INLINE size_t tile_rows_of(size_t bits) {
  return HAS_NARROW_SUMS && (bits == 5 || bits == 6) ? TILE_ROWS / 2 : TILE_ROWS;
}

/** Compiles a tile for each number of rows, and for each kind of dot product that the set has. */
__attribute__((noinline)) static void multiply_any_tile(const Tile *tile, size_t count,
                                                        size_t bits) {
  const size_t steps = tile->group_steps;
  UNROLL for (size_t rows = 1; rows <= TILE_ROWS; rows++) {
    if (count != rows) continue;
    if (!HAS_NARROW_SUMS || bits == 8)
      multiply_tile(tile, rows, 8, 4, steps);
    else if (bits == 6 && rows <= tile_rows_of(6) && steps == 4)
      multiply_tile(tile, rows, 6, narrow_steps(6, 4), 4);
    else if (bits == 6 && rows <= tile_rows_of(6))
      multiply_tile(tile, rows, 6, narrow_steps(6, 4), steps);
    else if (bits == 5 && rows <= tile_rows_of(5))
      multiply_tile(tile, rows, 5, narrow_steps(5, 8), 8);
    else if (steps == 4)
      multiply_tile(tile, rows, 4, 4, 4);
    else if (steps == 8)
      multiply_tile(tile, rows, 4, 8, 8);
    else
      multiply_tile(tile, rows, 4, 8, steps);
  }
}

typedef void UnpackPanel(const Product *product, size_t start, Panel *panel);

static void multiply_many(const Product *product, UnpackPanel *unpack, Sums *out) {
  const Linear *linear = product->linear;
  const size_t size = linear->group_size, groups = groups_of(linear), rows = product->rows;
  const size_t bits = bits_of(linear->format), row_tiles = divide_up(rows, tile_rows_of(bits));
  const size_t tile_rows = divide_up(rows, row_tiles);
  const size_t tiles = divide_up(linear->depth, CHUNK) * row_tiles *
                       divide_up(product->columns.count, TILE_VECTORS * LANES);
  prefetch_scales(product->next, bits, groups);
  uintptr_t ahead =
      (uintptr_t)product->next.matrix->levels + column_bytes_of(linear, product->next.first);
  const uintptr_t end = ahead + column_bytes_of(linear, product->next.count);
  const size_t tile_lines = divide_up(end - ahead, 64 * tiles);
  Panel panel;
  __builtin_memset(out, 0, rows * sizeof *out);
  for (size_t start = 0, group = 0; group < groups; start += CHUNK, group += CHUNK / size) {
    unpack(product, start, &panel);
    Tile tile = {
        .levels = panel.levels,
        .scales = panel.scales,
        .first_group = group % SCALE_GROUPS,
        .groups = least(CHUNK / size, groups - group),
        .group_steps = size / 4,
        .all_rows = linear->rows,
        .with_offsets =
            has_offsets(product->columns.matrix) || adds_offsets(LAYOUTS[linear->format]),
    };
    for (size_t row = 0; row < rows; row += tile_rows) {
      size_t own = product->first_row + row;
      tile.x = product->activations->levels + start * linear->rows + own * CHUNK;
      tile.x_groups = product->activations->groups + group * linear->rows + own;
      tile.sums = out + row;
      for (tile.vector = 0; tile.vector * LANES < product->columns.count;
           tile.vector += TILE_VECTORS) {
        for (size_t line = 0; line < tile_lines && ahead < end; line++, ahead += 64)
          prefetch(ahead);
        multiply_any_tile(&tile, least(tile_rows, rows - row), bits);
      }
    }
  }
}
