// Copies state between the order in which our kernels keep it, which kernels.h describes, and the
// order in which it is handed over. With `is_in` it goes into the kernels' memory, otherwise out.
#include <string.h>

#include "kernels.h"

/** Where a matrix starts, and how many bytes apart its rows are. */
typedef struct {
  uint8_t *start;
  size_t stride;
} Rows;

enum { HALF_BYTES = 2, FLOAT_BYTES = 4, SQUARE = 8 };

/** Every processor has vectors of this size. */
typedef uint16_t SquareRow __attribute__((vector_size(SQUARE * HALF_BYTES)));

INLINE uint8_t *cell(Rows matrix, size_t row, size_t column, size_t bytes) {
  return matrix.start + row * matrix.stride + column * bytes;
}

/** Interleaving the upper half of the rows with the lower half three times transposes them. */
INLINE void transpose_square(Rows from, Rows to) {
  SquareRow rows[SQUARE], mixed[SQUARE];
#pragma unroll
  for (size_t row = 0; row < SQUARE; row++)
    memcpy(&rows[row], from.start + row * from.stride, sizeof(SquareRow));
#pragma unroll
  for (size_t round = 0; round < 3; round++) {
#pragma unroll
    for (size_t row = 0; row < SQUARE / 2; row++) {
      SquareRow upper = rows[row], lower = rows[row + SQUARE / 2];
      mixed[2 * row] = __builtin_shufflevector(upper, lower, 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * row + 1] = __builtin_shufflevector(upper, lower, 4, 12, 5, 13, 6, 14, 7, 15);
    }
    memcpy(rows, mixed, sizeof rows);
  }
#pragma unroll
  for (size_t row = 0; row < SQUARE; row++)
    memcpy(to.start + row * to.stride, &rows[row], sizeof(SquareRow));
}

/** The rows and columns are those of `from`, and each number has so many bytes. */
INLINE void transpose(Rows from, Rows to, size_t rows, size_t columns, size_t bytes) {
  size_t square_rows = bytes == HALF_BYTES ? rows - rows % SQUARE : 0;
  size_t square_columns = columns - columns % SQUARE;
  for (size_t row = 0; row < square_rows; row += SQUARE)
    for (size_t column = 0; column < square_columns; column += SQUARE)
      transpose_square((Rows){cell(from, row, column, bytes), from.stride},
                       (Rows){cell(to, column, row, bytes), to.stride});
  for (size_t row = 0; row < rows; row++)
    for (size_t column = row < square_rows ? square_columns : 0; column < columns; column++)
      memcpy(cell(to, column, row, bytes), cell(from, row, column, bytes), bytes);
}

/** The rows and columns are the handed matrix's. */
INLINE void copy_transposed(bool is_in, Rows own, Rows handed, size_t rows, size_t columns,
                            size_t bytes) {
  if (is_in)
    transpose(handed, own, rows, columns, bytes);
  else
    transpose(own, handed, columns, rows, bytes);
}

static void copy_rows(bool is_in, Rows own, Rows handed, size_t rows, size_t row_bytes) {
  Rows from = is_in ? handed : own, to = is_in ? own : handed;
  for (size_t row = 0; row < rows; row++)
    memcpy(to.start + row * to.stride, from.start + row * from.stride, row_bytes);
}

/** Copies `count` tokens, which start at `in_page` in the page and at `in_handed` in the keys and
    the values. Those are `[heads][length][size]`. */
EXPORT void stagecoach_copy_page(bool is_in, uint8_t *page, uint8_t *keys, uint8_t *values,
                                 size_t heads, size_t length, size_t size, size_t in_page,
                                 size_t in_handed, size_t count) {
  size_t token_bytes = size * HALF_BYTES, padded_bytes = divide_up(size, 16) * 16 * HALF_BYTES;
  for (size_t head = 0; head < heads; head++) {
    uint8_t *own = page + head * 2 * PAGE_TOKENS * padded_bytes;
    size_t handed = (head * length + in_handed) * token_bytes;
    copy_transposed(is_in, (Rows){own + in_page * HALF_BYTES, PAGE_TOKENS * HALF_BYTES},
                    (Rows){keys + handed, token_bytes}, count, size, HALF_BYTES);
    copy_rows(is_in, (Rows){own + (PAGE_TOKENS + in_page) * padded_bytes, padded_bytes},
              (Rows){values + handed, token_bytes}, count, token_bytes);
  }
}

/** A convolution's state is handed over as `[channels][tokens]`. */
EXPORT void stagecoach_copy_convolution(bool is_in, uint8_t *own, uint8_t *handed, size_t channels,
                                        size_t tokens) {
  copy_transposed(is_in, (Rows){own, channels * FLOAT_BYTES}, (Rows){handed, tokens * FLOAT_BYTES},
                  channels, tokens, FLOAT_BYTES);
}

/** The delta rule's state is handed over as `[heads][key_size][value_size]`. */
EXPORT void stagecoach_copy_delta_rule(bool is_in, uint8_t *own, uint8_t *handed, size_t heads,
                                       size_t key_size, size_t value_size) {
  for (size_t head = 0; head < heads; head++) {
    for (size_t first = 0; first < value_size; first += STRIP) {
      size_t strip_bytes = least(STRIP, value_size - first) * FLOAT_BYTES;
      Rows strip = {own + (head * value_size + first) * key_size * FLOAT_BYTES, strip_bytes};
      Rows columns = {handed + (head * key_size * value_size + first) * FLOAT_BYTES,
                      value_size * FLOAT_BYTES};
      copy_rows(is_in, strip, columns, key_size, strip_bytes);
    }
  }
}
