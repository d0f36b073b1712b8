// Moves the weights of a GGUF file into tiles (tiles.h) at import, and reads either as floats.
// Nothing here rounds, so all PCs give the same bytes. It is part of the WebAssembly module too.
#include "tiles.h"

#ifdef __x86_64__
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#endif

#define UNROLL _Pragma("clang loop unroll(full)")

typedef uint8_t Bytes __attribute__((ext_vector_type(16)));

/** One row's block, with a byte for each number. */
typedef struct {
  /** The bits of a float16, or an exponent. */
  uint16_t scale, offset;
  uint8_t zero_point, factors[32], levels[MOST_BLOCK];
} Block;

INLINE uint16_t half_at(const uint8_t *bytes) {
  return (uint16_t)(bytes[0] | bytes[1] << 8);
}

// The file's blocks

/**
 * Reads `count` numbers of some bits into `out`, above its lowest `shift` bits. The file has them
 * in runs of `width` bytes: the first `width` numbers in the bytes' lowest bits, the next above
 * those.
 */
INLINE void spread(uint8_t *out, size_t count, const uint8_t *in, size_t width, size_t bits,
                   size_t shift) {
  const size_t run = width * 8 / bits;
  UNROLL for (size_t at = 0; at < count; at += 16) {
    Bytes packed, lower = 0;
    __builtin_memcpy(&packed, in + at / run * width + at % width, 16);
    if (shift > 0) __builtin_memcpy(&lower, out + at, 16);
    Bytes own = packed >> (uint8_t)(at % run / width * bits) & (uint8_t)((1 << bits) - 1);
    own = lower | own << (uint8_t)shift;
    __builtin_memcpy(out + at, &own, 16);
  }
}

/** The number at `index`, where numbers fill one byte after another from the lowest bit up. */
INLINE uint8_t field_at(const uint8_t *bytes, size_t bits, size_t index) {
  return bytes[index * bits / 8] >> (index * bits % 8) & ((1 << bits) - 1);
}

/** Eight bytes have the first four factors of each kind, and on top two bits of the other four. */
INLINE void read_six_bit_pairs(const uint8_t *in, uint8_t *factors) {
  UNROLL for (size_t at = 0; at < 8; at++) {
    size_t kind = at / 4, place = 8 * kind + at % 4;
    factors[place] = in[at] & 63;
    factors[place + 4] = (uint8_t)(field_at(in + 8 + at % 4, 4, kind) | in[at] >> 6 << 4);
  }
}

/** The formats with factors subtract their offsets, and tiles add them. */
enum { HALF_SIGN = 0x8000 };

INLINE void read_source(Format format, const uint8_t *in, Block *block) {
  const Layout layout = LAYOUTS[format];
  uint8_t *levels = block->levels, *factors = block->factors;
  block->scale = layout.has_exponents ? in[0] : half_at(in);
  block->offset = layout.has_offsets ? half_at(in + 2) : 0;
  block->zero_point = layout.has_zero_points ? in[2] & 15 : 0;
  switch (format) {
    case INT4_128:
    case INT4_64:
    case INT6_64:
      in += source_bytes(format) - layout.weights;
      for (size_t at = 0; at < layout.weights; at++)
        levels[at] = in[at] & (format == INT6_64 ? 63 : 15);
      return;
    case Q8_0:
      for (size_t at = 0; at < 32; at++) levels[at] = in[2 + at] ^ 128;
      return;
    case Q2_K:
      spread(factors, 32, in, 16, 4, 0);
      spread(levels, 256, in + 16, 32, 2, 0);
      block->scale = half_at(in + 80);
      block->offset = half_at(in + 82) ^ HALF_SIGN;
      return;
    case Q3_K:
      spread(levels, 256, in + 32, 32, 2, 0);
      spread(levels, 256, in, 32, 1, 2);
      UNROLL for (size_t at = 0; at < 16; at++) factors[at] =
          (uint8_t)(field_at(in + 96 + at % 8, 4, at / 8) | field_at(in + 104 + at % 4, 2, at / 4)
                                                                << 4);
      block->scale = half_at(in + 108);
      return;
    case Q4_K:
    case Q5_K:
      block->offset ^= HALF_SIGN;
      read_six_bit_pairs(in + 4, factors);
      spread(levels, 256, in + source_bytes(format) - 128, 32, 4, 0);
      if (format == Q5_K) spread(levels, 256, in + 16, 32, 1, 4);
      return;
    case Q6_K:
      spread(levels, 256, in, 64, 4, 0);
      spread(levels, 256, in + 128, 32, 2, 4);
      for (size_t at = 0; at < 16; at++) factors[at] = in[192 + at] ^ 128;
      block->scale = half_at(in + 208);
      return;
    case IQ4_XS:
      UNROLL for (size_t at = 0; at < 8; at++) factors[at] =
          (uint8_t)(field_at(in + 4, 4, at) | field_at(in + 2, 2, at) << 4);
      spread(levels, 256, in + 8, 16, 4, 0);
      return;
    default:
      // The other blocks have 32 levels. They end with the low bits, after the high ones if any.
      in += source_bytes(format) - 16;
      spread(levels, 32, in, 16, 4, 0);
      if (layout.levels.high_bits == 0) return;
      UNROLL for (size_t at = 0; at < 32; at++) levels[at] |= field_at(in - 4, 1, at) << 4;
  }
}

// Floats

INLINE bool is_finite_half(Format format, uint16_t bits) {
  uint16_t exponent = format == BFLOAT_16 ? 0x7f80 : 0x7c00;
  return (bits & exponent) != exponent;
}

/** With a higher exponent, the largest level is infinite. The highest stands for NaN. */
enum { MOST_EXPONENT = 252 };

INLINE bool is_finite(Format format, const Block *block) {
  if (LAYOUTS[format].has_exponents) return block->scale <= MOST_EXPONENT;
  return is_finite_half(format, block->scale) && is_finite_half(format, block->offset);
}

/** For finite numbers. */
INLINE float widen_half(Format format, uint32_t bits) {
  if (format == BFLOAT_16) return __builtin_bit_cast(float, bits << 16);
  float magnitude = __builtin_bit_cast(float, (bits & 0x7fff) << 13) * 0x1p112f;
  return bits & HALF_SIGN ? -magnitude : magnitude;
}

typedef struct {
  float scale, offset;
} Group;

INLINE Group group_at(Format format, const Block *block, size_t index) {
  const Layout layout = LAYOUTS[format];
  // The exponent 0 marks a block of zeros. It is taken as 0, since subnormal numbers are slow.
  Group group = {layout.has_exponents ? __builtin_bit_cast(float, (uint32_t)block->scale << 23) / 2
                                      : widen_half(format, block->scale),
                 widen_half(format, block->offset)};
  if (layout.has_zero_points) group.offset = (float)-block->zero_point * group.scale;
  if (layout.factors.low_bits == 0) return group;
  group.scale *= (float)(block->factors[index] - layout.factors.zero);
  if (layout.has_offsets) group.offset *= (float)block->factors[groups_in(layout) + index];
  return group;
}

INLINE uint8_t level_at(Layout layout, const Block *block, size_t at) {
  return layout.table ? layout.table[block->levels[at]] : block->levels[at];
}

INLINE void write_floats(Format format, const Block *block, float *out) {
  const Layout layout = LAYOUTS[format];
  for (size_t index = 0; index < groups_in(layout); index++) {
    Group group = group_at(format, block, index);
    for (size_t at = index * layout.group_size; at < (index + 1) * layout.group_size; at++)
      out[at] =
          group.scale * (float)(level_at(layout, block, at) - layout.levels.zero) + group.offset;
  }
}

// Tiles

/** `lines` points at the column's word in the first line. */
INLINE void pack(Packing packing, const uint8_t *numbers, size_t count, uint8_t *lines) {
  if (packing.low_bits == 0) return;
  const size_t parts = 8 / packing.low_bits, steps = count / 4;
  typedef uint8_t Word __attribute__((ext_vector_type(4)));
  Word words[MOST_BLOCK / 4] = {0};
  UNROLL for (size_t step = 0; step < steps; step++) {
    const uint8_t *first = numbers + step / parts * parts * 4 + step % parts;
    Word own = {first[0], first[parts], first[2 * parts], first[3 * parts]};
    Place low = low_place(packing, step), high = high_place(packing, count, step);
    words[low.line] |= (own & (uint8_t)((1 << packing.low_bits) - 1)) << (uint8_t)low.shift;
    if (packing.high_bits > 0)
      words[high.line] |= own >> (uint8_t)packing.low_bits << (uint8_t)high.shift;
  }
  UNROLL for (size_t line = 0; line < packed_bytes(packing, count) / LINE_BYTES; line++)
      __builtin_memcpy(lines + line * LINE_BYTES, &words[line], 4);
}

INLINE void unpack(Packing packing, const uint8_t *lines, size_t count, uint8_t *numbers) {
  if (packing.low_bits == 0) return;
  UNROLL for (size_t at = 0; at < count; at++) {
    const uint8_t *bytes = lines + byte_of(packing, at);
    size_t step = step_of(packing, at);
    Place low = low_place(packing, step), high = high_place(packing, count, step);
    numbers[at] = bytes[low.line * LINE_BYTES] >> low.shift & ((1 << packing.low_bits) - 1);
    if (packing.high_bits == 0) continue;
    numbers[at] |= (bytes[high.line * LINE_BYTES] >> high.shift & ((1 << packing.high_bits) - 1))
                   << packing.low_bits;
  }
}

/** Nibbles must be set in their order. */
INLINE void set_nibble(uint8_t *bytes, size_t index, uint8_t value) {
  bytes[index / 2] = index % 2 ? (uint8_t)(bytes[index / 2] | value << 4) : value;
}

INLINE void write_tiled(Layout layout, const Block *block, size_t column, uint8_t *out) {
  if (layout.has_exponents)
    out[column] = (uint8_t)block->scale;
  else
    __builtin_memcpy(out + 2 * column, &block->scale, 2);
  if (layout.has_offsets)
    __builtin_memcpy(out + offsets_start(layout) + 2 * column, &block->offset, 2);
  if (layout.has_zero_points) set_nibble(out + offsets_start(layout), column, block->zero_point);
  out += 4 * column;
  pack(layout.factors, block->factors, factors_in(layout), out + factors_start(layout));
  pack(layout.levels, block->levels, layout.weights, out + levels_start(layout));
}

INLINE void read_tiled(Layout layout, const uint8_t *in, size_t column, bool with_levels,
                       Block *block) {
  block->scale = layout.has_exponents ? in[column] : half_at(in + 2 * column);
  block->offset = layout.has_offsets ? half_at(in + offsets_start(layout) + 2 * column) : 0;
  block->zero_point = layout.has_zero_points ? field_at(in + offsets_start(layout), 4, column) : 0;
  in += 4 * column;
  unpack(layout.factors, in + factors_start(layout), factors_in(layout), block->factors);
  if (with_levels) unpack(layout.levels, in + levels_start(layout), layout.weights, block->levels);
}

// Whole rows. Each of these is compiled for each format.

INLINE bool tile_rows(Format format, const uint8_t *source, size_t rows, size_t width,
                      uint8_t *tiles) {
  const Layout layout = LAYOUTS[format];
  const size_t blocks = width / layout.weights, tile_bytes = blocks * block_bytes(layout);
  if (rows % TILE_COLUMNS > 0)
    __builtin_memset(tiles + rows / TILE_COLUMNS * tile_bytes, 0, tile_bytes);
  bool are_finite = true;
  for (size_t row = 0; row < rows; row++) {
    uint8_t *out = tiles + row / TILE_COLUMNS * tile_bytes;
    for (size_t index = 0; index < blocks; index++, source += source_bytes(format)) {
      Block block;
      if (has_levels(format))
        read_source(format, source, &block);
      else
        block.scale = half_at(source), block.offset = block.zero_point = 0;
      are_finite &= is_finite(format, &block);
      write_tiled(layout, &block, row % TILE_COLUMNS, out + index * block_bytes(layout));
    }
  }
  return are_finite;
}

INLINE bool dequantize(Format format, const uint8_t *source, size_t count, float *out) {
  bool are_finite = true;
  for (size_t at = 0; at < count; at += LAYOUTS[format].weights, source += source_bytes(format)) {
    Block block;
    read_source(format, source, &block);
    are_finite &= is_finite(format, &block);
    write_floats(format, &block, out + at);
  }
  return are_finite;
}

INLINE void read_row(Format format, const uint8_t *tiles, size_t row, size_t width, float *out) {
  const Layout layout = LAYOUTS[format];
  const size_t blocks = width / layout.weights;
  tiles += row / TILE_COLUMNS * blocks * block_bytes(layout);
  for (size_t index = 0; index < blocks; index++, out += layout.weights) {
    Block block;
    read_tiled(layout, tiles + index * block_bytes(layout), row % TILE_COLUMNS, true, &block);
    if (has_levels(format))
      write_floats(format, &block, out);
    else
      *out = widen_half(format, block.scale);
  }
}

INLINE void untile_rows(Format format, const uint8_t *tiles, size_t rows, size_t width,
                        float *scales, uint8_t *levels, void *others) {
  const Layout layout = LAYOUTS[format];
  float *offsets = others;
  const size_t blocks = width / layout.weights;
  const bool in_pairs = layout.levels.low_bits == 4 && !layout.levels.high_bits && !layout.table;
  for (size_t row = 0; row < rows; row++) {
    const uint8_t *in = tiles + row / TILE_COLUMNS * blocks * block_bytes(layout);
    for (size_t index = 0; index < blocks; index++, in += block_bytes(layout)) {
      Block block;
      read_tiled(layout, in, row % TILE_COLUMNS, !in_pairs, &block);
      if (layout.has_zero_points)
        set_nibble((uint8_t *)others + row * ((blocks + 1) / 2), index, block.zero_point);
      for (size_t own = 0; own < groups_in(layout); own++) {
        Group group = group_at(format, &block, own);
        *scales++ = group.scale;
        if (layout.has_offsets) *offsets++ = group.offset;
      }
      // Pairs of levels lie in a tile's words as they do in MatMulNBits.
      const uint8_t *words = in + levels_start(layout) + 4 * (row % TILE_COLUMNS);
      for (size_t line = 0; in_pairs && line < layout.weights / 8; line++, levels += 4)
        __builtin_memcpy(levels, words + line * LINE_BYTES, 4);
      for (size_t at = 0; !in_pairs && has_levels(format) && at < layout.weights; at++)
        *levels++ = (uint8_t)(level_at(layout, &block, at) - layout.levels.zero + 128);
    }
  }
}

bool stagecoach_tile(const uint8_t *source, Format format, uint32_t rows, uint32_t width,
                     uint8_t *tiles) {
#define TILE(name) \
  if (format == name) return tile_rows(name, source, rows, width, tiles);
  TILE(FLOAT_16) TILE(BFLOAT_16) BLOCK_FORMATS(TILE);
  return false;
}

bool stagecoach_dequantize(const uint8_t *source, Format format, uint32_t rows, uint32_t width,
                           float *out) {
#define DEQUANTIZE(name) \
  if (format == name) return dequantize(name, source, (size_t)rows * width, out);
  BLOCK_FORMATS(DEQUANTIZE);
  return false;
}

void stagecoach_untile(const uint8_t *tiles, Format format, uint32_t rows, uint32_t width,
                       float *scales, uint8_t *levels, void *others) {
#define UNTILE(name) \
  if (format == name) return untile_rows(name, tiles, rows, width, scales, levels, others);
  UNTILE(FLOAT_16) UNTILE(BFLOAT_16) BLOCK_FORMATS(UNTILE);
}

void read_tiled_row(const uint8_t *tiles, Format format, size_t row, size_t width, float *out) {
#define READ_ROW(name) \
  if (format == name) return read_row(name, tiles, row, width, out);
  READ_ROW(FLOAT_16) READ_ROW(BFLOAT_16) BLOCK_FORMATS(READ_ROW);
}

#ifdef __x86_64__
#pragma clang attribute pop
#endif
