// LoRA adapters' updates of a Linear: to some rows of a product, each adds `(x * down) * up`.
// kernels.h includes this.
#pragma once

/** The bfloat16 values of two neighbouring ranks, for 16 places. The even rank has the low halves.
 */
typedef uint32_t PairLine[16];

enum {
  /** An update's rank is filled up with zeros to a multiple of this. */
  RANK_STEP = 4,
  MOST_UPDATE_RANK = 1024,
};

typedef struct {
  bool is_of_gate;
  size_t first_row, rows;
  /** The columns that it changes, in tiles of 16. Zeros fill the first and the last tile up. */
  size_t first_tile, tiles;
  size_t rank;
  /** `[rank / 2][tiles of the depth]`, and `[tiles][rank / 2]`. */
  const PairLine *down, *up;
  /** `[rows][rank]`: `x * down`, which `run_updated_linear` fills in. */
  float *inner;
} Update;
