// A mixture of experts: each row goes through the few gated MLPs that its logits choose.
#pragma once

#include "kernels.h"

enum { MOST_EXPERTS = 1 << 12, MOST_CHOSEN = 64 };

/** `output = the sum of share * down(activation(gate(x)) * up(x)) over the chosen + residual`. */
typedef struct {
  size_t rows, count, chosen;
  /** `[rows][count]`. The highest are chosen, and of equal ones the first. */
  const float *logits;
  /** Whether the shares are the softmax of the chosen logits, or else part of that of all. */
  bool renormalizes;
  /** `[count]`, or null. An expert's share is multiplied by this. */
  const float *scales;
  /**
   * The first expert's three products. The others' arrays follow theirs. Each has a format of its
   * own, and no gate. `up` has the input, its norm and the activation, and `down` has the residual,
   * the rounding and the output.
   */
  Linear gate, up, down;
} Experts;

/** One of the three products, for one expert. */
INLINE Linear of_expert(const Linear *first, size_t expert) {
  Linear own = *first;
  Matrix *matrix = &own.weights;
  size_t columns = expert * first->columns;
  matrix->levels += expert * matrix_bytes_of(first);
  if (matrix->scales) matrix->scales += columns * groups_of(first);
  if (matrix->zero_points) matrix->zero_points += columns * zero_point_bytes_of(first);
  if (matrix->float_zero_points) matrix->float_zero_points += columns * groups_of(first);
  if (matrix->bias) matrix->bias += columns;
  return own;
}

/** False if there is no memory for the activations. */
EXPORT bool run_experts(const InstructionSet *set, const Threads *threads, const Experts *experts);
