// Products with a matrix in tiles (../tiles.h). Each function here is compiled for each format, so
// that all which the format's layout says is a constant.
#pragma once

#include "many-rows.h"

enum {
  /** A tile's line is this many vectors. */
  LINE_VECTORS = TILE_COLUMNS / LANES,
  /** Each plane has whole lines for a run of this many weights. */
  RUN = 32,
  RUN_STEPS = RUN / 4,
  /** Weights are prefetched this far ahead: half and twice as far were up to a tenth slower. */
  NEAR_BYTES = 8192,
  /** One line of each page is prefetched this far ahead. */
  FAR_BYTES = 32768,
};

/** A step's numbers. `low` and `high` are the lines from which its place in each plane counts. */
INLINE Words read_step(Packing packing, const uint8_t *low, const uint8_t *high, size_t step) {
  const uint32_t low_bits = (uint32_t)packing.low_bits, ones = 0x01010101;
  Place place = low_place(packing, step);
  Words numbers = LOAD(Words, low + place.line * LINE_BYTES);
  if (low_bits < 8) numbers = numbers >> (uint32_t)place.shift & ones * ((1u << low_bits) - 1);
  if (packing.high_bits == 0) return numbers;
  place = high_place(packing, 0, step);
  Words top = LOAD(Words, high + place.line * LINE_BYTES);
  uint32_t shift = (uint32_t)place.shift;
  top = shift > low_bits ? top >> (shift - low_bits) : top << (low_bits - shift);
  return numbers | (top & (ones * ((1u << packing.high_bits) - 1) << low_bits));
}

/** Where the high bits of `count` numbers start. */
INLINE const uint8_t *high_plane(Packing packing, const uint8_t *lines, size_t count) {
  return lines + high_place(packing, count, 0).line * LINE_BYTES;
}

/** A step of one of a block's runs, for a vector of its columns, as `dot` takes it. */
INLINE Words read_levels(Format format, const uint8_t *block, size_t vector, size_t run,
                         size_t step) {
  const Layout layout = LAYOUTS[format];
  const Packing packing = layout.levels;
  const uint8_t *lines = block + levels_start(layout) + vector * sizeof(Words);
  const uint8_t *high = high_plane(packing, lines, layout.weights);
  Words levels = read_step(packing, lines + run * packing.low_bits * LINE_BYTES,
                           high + run * packing.high_bits * LINE_BYTES, step);
  const bool flips = HAS_SIGNED_BYTES && bits_of(format) == 8;
  if (layout.table)
    return look_up(LOAD(Bytes16, layout.table) ^ (int8_t)(flips ? -128 : 0), levels);
  return flips ? levels ^ 0x80808080 : levels;
}

INLINE Floats read_factor(Layout layout, const uint8_t *block, size_t vector, size_t index) {
  const Packing packing = layout.factors;
  const uint8_t *lines = block + factors_start(layout) + vector * sizeof(Words);
  const uint8_t *high = high_plane(packing, lines, factors_in(layout));
  Words four = read_step(packing, lines, high, step_of(packing, index));
  Ints own = (Ints)(four >> (uint32_t)(8 * byte_of(packing, index)) & 255);
  return CONVERT(own - packing.zero, Floats);
}

INLINE Floats read_halves(Format format, const uint8_t *halves, size_t vector) {
  typedef uint16_t Shorts VECTOR(LANES);
  halves += vector * sizeof(Halves);
  if (format == BFLOAT_16) return (Floats)(CONVERT(LOAD(Shorts, halves), Words) << 16);
  return CONVERT(LOAD(Halves, halves), Floats);
}

INLINE Ints read_zero_points(const uint8_t *nibbles, size_t vector) {
  Words columns;
  UNROLL for (size_t lane = 0; lane < LANES; lane++) columns[lane] =
      (uint32_t)(vector * LANES + lane);
  Words words = columns < 8 ? (Words)LOAD(uint32_t, nibbles) : (Words)LOAD(uint32_t, nibbles + 4);
  return (Ints)(words >> columns % 8 * 4 & 15);
}

/** Those of each of a block's groups, for a vector of its columns. */
INLINE void read_scales(Format format, const uint8_t *block, size_t vector, Scales *out) {
  typedef uint8_t Exponents VECTOR(LANES);
  const Layout layout = LAYOUTS[format];
  const Floats scale =
      layout.has_exponents
          ? (Floats)(CONVERT(LOAD(Exponents, block + vector * LANES), Words) << 23) * 0.5f
          : read_halves(format, block, vector);
  const Floats offset =
      layout.has_offsets ? read_halves(format, block + offsets_start(layout), vector) : 0;
  if (layout.has_zero_points)
    out->offset = CONVERT(-read_zero_points(block + offsets_start(layout), vector), Floats) * scale;
  const bool has_factors = layout.factors.low_bits > 0;
  UNROLL for (size_t group = 0; group < groups_in(layout); group++) {
    out[group].scale = has_factors ? scale * read_factor(layout, block, vector, group) : scale;
    if (!layout.has_offsets) continue;
    size_t second = groups_in(layout) + group;
    out[group].offset = has_factors ? offset * read_factor(layout, block, vector, second) : offset;
  }
}

INLINE size_t tile_bytes_of(Format format, size_t depth) {
  return depth / LAYOUTS[format].weights * block_bytes(LAYOUTS[format]);
}

/** The tile that has a product's column. For one past its last, that is its last tile. */
INLINE const uint8_t *tile_at(const Product *product, Format format, size_t column) {
  Columns own = product->columns;
  size_t tile = (own.first + least(column, own.count - 1)) / TILE_COLUMNS;
  return own.matrix->levels + tile * tile_bytes_of(format, product->linear->depth);
}

/** The weights that a thread reads, as one stream that goes on into its next product. */
typedef struct {
  uintptr_t end, jump;
} Stream;

INLINE Stream stream_of(const Product *product, Format format) {
  size_t tile_bytes = tile_bytes_of(format, product->linear->depth);
  uintptr_t end = (uintptr_t)tile_at(product, format, SIZE_MAX) + tile_bytes;
  Columns next = product->next;
  return (Stream){end,
                  (uintptr_t)next.matrix->levels + next.first / TILE_COLUMNS * tile_bytes - end};
}

INLINE uintptr_t ahead_of(Stream stream, const uint8_t *place, size_t bytes) {
  uintptr_t ahead = (uintptr_t)place + bytes;
  return ahead < stream.end ? ahead : ahead + stream.jump;
}

/** With few rows, a longer group is one run. */
INLINE size_t run_of(Layout layout) {
  return layout.group_size > RUN ? layout.group_size : RUN;
}

/** Adds a run of a vector of columns to each row's sums. The other arguments start at that run. */
INLINE void add_run(Format format, const uint8_t *block, size_t vector, size_t run,
                    const Scales *scales, const int8_t *x, const RoundedGroup *x_groups,
                    size_t all_rows, size_t rows, uintptr_t ahead, Floats *sums) {
  const Layout layout = LAYOUTS[format];
  const size_t bits = bits_of(format), group_steps = layout.group_size / 4;
  const size_t bytes = block_bytes(layout) * RUN / layout.weights;
  const bool is_narrow = HAS_NARROW_SUMS && bits < 8;
  UNROLL for (size_t group = 0; group < run_of(layout) / layout.group_size;
              group++, x_groups += all_rows) {
    Ints dots[FEW_ROWS], narrow[FEW_ROWS] = {0};
    UNROLL for (size_t row = 0; row < rows; row++) dots[row] =
        zero_of(format) == 0 ? 0 : x_groups[row].start;
    UNROLL for (size_t own = 0; own < group_steps; own++) {
      size_t step = group * group_steps + own;
      // A few lines at a time: a long group's all at once were a tenth slower.
      UNROLL for (size_t at = 0; at < bytes; at += 64) {
        if (vector == 0 && step % RUN_STEPS == 0) prefetch(ahead + step / RUN_STEPS * bytes + at);
      }
      Words levels = read_levels(format, block, vector, run, step);
      UNROLL for (size_t row = 0; row < rows; row++) {
        Ints *sum = is_narrow ? &narrow[row] : &dots[row];
        *sum = dot(*sum, levels, bits, x + row * CHUNK + 4 * step);
        if (!is_narrow || (own + 1) % narrow_steps(bits, group_steps) > 0) continue;
        dots[row] += widen(narrow[row]);
        narrow[row] = 0;
      }
    }
    UNROLL for (size_t row = 0; row < rows; row++) sums[row] =
        add_group(sums[row], dots[row], &scales[group], adds_offsets(layout), &x_groups[row]);
  }
}

/** Bound by memory, so each weight goes from its file through registers into all rows' sums. */
INLINE void multiply_tiles(const Product *product, Format format, size_t rows, Sums *out) {
  const Layout layout = LAYOUTS[format];
  const size_t depth = product->linear->depth, all_rows = product->linear->rows;
  const size_t length_of_run = run_of(layout), runs = layout.weights / length_of_run;
  const size_t run_groups = length_of_run / layout.group_size;
  const size_t run_bytes = block_bytes(layout) / runs;
  const Stream stream = stream_of(product, format);
  const uint8_t *block = tile_at(product, format, 0);
  for (size_t column = 0; column < product->columns.count; column += TILE_COLUMNS) {
    const int8_t *chunk = product->activations->levels + product->first_row * CHUNK;
    const RoundedGroup *x_groups = product->activations->groups + product->first_row;
    Floats sums[LINE_VECTORS][FEW_ROWS] = {0};
    for (size_t start = 0; start < depth; start += CHUNK, chunk += all_rows * CHUNK) {
      const size_t length = least(CHUNK, depth - start);
      uintptr_t ahead = ahead_of(stream, block, NEAR_BYTES);
      prefetch_pages(ahead_of(stream, block, FAR_BYTES), CHUNK / length_of_run * run_bytes);
      for (const int8_t *x = chunk; x < chunk + length; block += block_bytes(layout)) {
        Scales scales[LINE_VECTORS][SCALE_GROUPS];
        UNROLL for (size_t vector = 0; vector < LINE_VECTORS; vector++)
            read_scales(format, block, vector, scales[vector]);
        _Pragma("clang loop unroll(disable)") for (size_t run = 0; run < runs; run++) {
          UNROLL for (size_t vector = 0; vector < LINE_VECTORS; vector++)
              add_run(format, block, vector, run, scales[vector] + run * run_groups, x, x_groups,
                      all_rows, rows, ahead, sums[vector]);
          ahead += run_bytes;
          x += length_of_run;
          x_groups += run_groups * all_rows;
        }
      }
    }
    UNROLL for (size_t row = 0; row < rows; row++) {
      UNROLL for (size_t vector = 0; vector < LINE_VECTORS; vector++)
          STORE(out[row] + column + vector * LANES, sums[vector][row]);
    }
  }
}

INLINE void multiply_any_tiles(const Product *product, Format format, Sums *out) {
  UNROLL for (size_t rows = 1; rows <= FEW_ROWS; rows++) {
    if (product->rows == rows) multiply_tiles(product, format, rows, out);
  }
}

/** As `unpack_panel`. */
INLINE void unpack_tiles(const Product *product, Format format, size_t start, Panel *panel) {
  const Layout layout = LAYOUTS[format];
  const size_t runs = layout.weights / RUN, length = least(CHUNK, product->linear->depth - start);
  const size_t vectors = divide_up(product->columns.count, TILE_VECTORS * LANES) * TILE_VECTORS;
  for (size_t vector = 0; vector < vectors; vector++) {
    const uint8_t *block = tile_at(product, format, vector * LANES) + tile_bytes_of(format, start);
    for (size_t at = 0; at < length; at += layout.weights, block += block_bytes(layout)) {
      size_t group = (start + at) / layout.group_size % SCALE_GROUPS;
      read_scales(format, block, vector % LINE_VECTORS, panel->scales[vector] + group);
      _Pragma("clang loop unroll(disable)") for (size_t run = 0; run < runs; run++) {
        Words levels[RUN_STEPS];
        UNROLL for (size_t step = 0; step < RUN_STEPS; step++) levels[step] =
            read_levels(format, block, vector % LINE_VECTORS, run, step);
        UNROLL for (size_t step = 0; step < RUN_STEPS; step += 2)
            set_steps(panel, at / 4 + run * RUN_STEPS + step, vector, levels + step);
      }
    }
  }
}

/** Float16 or bfloat16 weights, times up to TILE_ROWS rows of floats. */
INLINE void multiply_half_tile(const Product *product, Format format, size_t first, size_t rows,
                               size_t column, Sums *out) {
  const size_t depth = product->linear->depth, line_bytes = block_bytes(LAYOUTS[format]);
  const float *x = product->activations->floats + (product->first_row + first) * depth;
  const uint8_t *tiles[TILE_VECTORS];
  UNROLL for (size_t vector = 0; vector < TILE_VECTORS; vector++) tiles[vector] =
      tile_at(product, format, column + vector / LINE_VECTORS * TILE_COLUMNS);
  Floats sums[TILE_ROWS][TILE_VECTORS] = {0};
  for (size_t at = 0; at < depth; at++) {
    UNROLL for (size_t vector = 0; vector < TILE_VECTORS; vector++) {
      const uint8_t *line = tiles[vector] + at * line_bytes;
      if (vector % LINE_VECTORS == 0) prefetch((uintptr_t)line + NEAR_BYTES / 4);
      Floats weights = read_halves(format, line, vector % LINE_VECTORS);
      UNROLL for (size_t row = 0; row < rows; row++) sums[row][vector] =
          FMA(weights, (Floats)x[row * depth + at], sums[row][vector]);
    }
  }
  UNROLL for (size_t row = 0; row < rows; row++) {
    UNROLL for (size_t vector = 0; vector < TILE_VECTORS; vector++)
        STORE(out[first + row] + column + vector * LANES, sums[row][vector]);
  }
}

INLINE void multiply_halves(const Product *product, Format format, Sums *out) {
  for (size_t column = 0; column < product->columns.count; column += TILE_VECTORS * LANES) {
    for (size_t first = 0; first < product->rows; first += TILE_ROWS) {
      size_t count = least(TILE_ROWS, product->rows - first);
      UNROLL for (size_t rows = 1; rows <= TILE_ROWS; rows++) {
        if (count == rows) multiply_half_tile(product, format, first, rows, column, out);
      }
    }
  }
}
