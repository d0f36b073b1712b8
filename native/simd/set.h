// Makes an instruction set's kernels from its primitives. The file that includes this defines:
//
//   SET, SET_NAME     its variable and its name
//   LANES             the floats of a register
//   UNIT_WORDS        see `transpose`: 4, 8 or 16
//   FEW_ROWS          the most rows whose sums stay in registers beside a transposed unit
//   TILE_ROWS, TILE_VECTORS   the most sums that stay in registers in a prompt's products
//   HAS_SIGNED_BYTES  whether `dot` takes 8-bit levels less 128, and not as they are stored
//   HAS_NARROW_SUMS   whether `dot` sums levels of under 8 bits in 16 bits, for up to 8 steps
//
//   transpose(bytes, stride, words)   lane i of words[w] = the word at bytes + i * stride + 4 * w
//   dot(sums, levels, bits, x)        adds to each lane its four levels times the four bytes at x
//   look_up(table, places)            each byte's entry in a table of sixteen
//   widen(sums)                       narrow sums, as 32 bits
//
// With HAS_ONE_ROW, a unit is one register, and it also defines these for one-row.h. A quarter is
// four lanes.
//
//   dot_bytes(levels, x)              in each lane, four 8-bit levels times that lane's bytes of x
//   dot_nibbles(low, x, high, y)      the same for two sets of 4-bit levels, added
//   add_pairs(a, b, bits)             in each quarter, the sums of a's neighbouring lanes, then b's
//   transpose_quarters(in, out, step) quarter f of out[q * step] = quarter q of in[f]
//
// With HAS_OWN_DOT_TILE, it also defines the `dot_tile` of many-rows.h. With
// HAS_OWN_PANEL_ORDER, its `order_steps` rearranges each two steps of a panel for that.
#pragma once

#include "attend.h"
#include "formats.h"
#include "recur.h"
#include "rows.h"
#include "shortlist.h"
#include "updates.h"

static double peak(int64_t rounds) {
  enum { STEPS = 32 };
  Words levels[STEPS][PANEL_VECTORS] = {0};
  int8_t x[TILE_ROWS * CHUNK] = {0};
  Ints dots[TILE_ROWS][TILE_VECTORS] = {0};
  for (int64_t round = 0; round < rounds; round++) {
    // The compiler must not know that all is zero.
    __asm__ volatile("" : : "r"(levels), "r"(x) : "memory");
    dot_tile(dots, TILE_ROWS, levels[0], 4, x, STEPS, HAS_NARROW_SUMS ? 8 : 4);
  }
  Ints all = 0;
  UNROLL for (size_t row = 0; row < TILE_ROWS; row++) {
    UNROLL for (size_t vector = 0; vector < TILE_VECTORS; vector++) all |= dots[row][vector];
  }
  return (double)rounds * (4 * STEPS * TILE_ROWS * TILE_VECTORS * LANES) + __builtin_reduce_or(all);
}

static uint64_t read_memory(const uint8_t *bytes, size_t length) {
  Ints16 all = 0;
  for (size_t at = 0; at + 64 <= length; at += 64) {
    prefetch((uintptr_t)bytes + at + 8192);
    all ^= LOAD(Ints16, bytes + at);
  }
  return (uint32_t)__builtin_reduce_xor(all);
}

const InstructionSet SET = {
    .name = SET_NAME,
    .few_rows = FEW_ROWS,
    .normalize = normalize,
    .round = round_values,
    .prepare_row = prepare_row,
    .multiply = multiply,
    .finish = finish,
    .project_down = project_down,
    .add_updates = add_updates,
    .store_head = store_head,
    .attend = attend,
    .convolve = convolve,
    .recall = recall,
    .shortlist = shortlist,
    .peak = peak,
    .read = read_memory,
};
