// A GGUF file's blocks must mean the same in tiles. test/tiles.test.ts has what they mean.
#include "../../native/twins.h"
#include "check.h"

void check_repack(size_t number) {
  Format format = Q4_0 + number % (FORMAT_COUNT - Q4_0);
  Layout layout = LAYOUTS[format];
  size_t rows = draw(1, 40), width = draw(1, 3) * layout.weights, bytes = source_bytes(format);
  DESCRIBE("Repacking %zu: %zu by %zu in format %d.", number, rows, width, format);
  float *wanted = allocate_output(rows * width), *found = allocate_output(width);
  uint8_t *source = allocate(rows * width / layout.weights * bytes);
  for (size_t block = 0; block < rows * width / layout.weights; block++) {
    uint8_t *own = source + block * bytes;
    do
      for (size_t at = 0; at < bytes; at++) own[at] = (uint8_t)draw(0, 255);
    while (!stagecoach_dequantize(own, format, 1, layout.weights, wanted + block * layout.weights));
  }
  Linear linear = {.format = format, .depth = width, .columns = rows};
  uint8_t *tiles = allocate(matrix_bytes_of(&linear));
  if (!stagecoach_tile(source, format, rows, width, tiles))
    fail("The repacking", "refuses finite weights", 0, false, true);
  for (size_t row = 0; row < rows; row++) {
    read_tiled_row(tiles, format, row, width, found);
    for (size_t at = 0; at < width; at++) {
      PlainGroup group =
          plain_tiled_group(&linear, &(Matrix){.levels = tiles}, row, at / layout.group_size);
      int level = group.levels[at % layout.group_size] - group.zero;
      float twin = group.scale * (float)level + group.offset, exact = wanted[row * width + at];
      if (found[at] != exact) fail("The lookup", "changes a weight", at, found[at], exact);
      if (twin != exact) fail("The repacking", "changes a weight", at, twin, exact);
    }
  }
}
