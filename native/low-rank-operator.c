// Reads a Linear node's updates from the worker's table and pool (src/worker/adapters/).
#include <stdlib.h>

#include "operators.h"

/** One update, for the tokens of one or more neighbouring sequences. */
typedef struct {
  uint32_t matrix, first_row, rows, first_tile, tiles, rank, first_line;
} TableRow;

/** False unless the update lies within the product and the pool. */
static bool read_update(const Linear *linear, const TableRow *row, Input pool, Update *update) {
  *update = (Update){.first_row = row->first_row,
                     .rows = row->rows,
                     .first_tile = row->first_tile,
                     .tiles = row->tiles,
                     .rank = row->rank};
  if (!is_within(update->rank, RANK_STEP, MOST_UPDATE_RANK) || update->rank % RANK_STEP != 0)
    return false;
  size_t up_line = row->first_line + update->rank / 2 * divide_up(linear->depth, 16);
  if (update->first_row + update->rows > linear->rows ||
      update->first_tile + update->tiles > divide_up(linear->columns, 16) ||
      up_line + update->rank / 2 * update->tiles > pool.bytes / sizeof(PairLine))
    return false;
  update->down = (const PairLine *)pool.data + row->first_line;
  update->up = (const PairLine *)pool.data + up_line;
  return true;
}

OrtStatus *run_with_updates(const Node *node, Run *run, Linear *linear, Input pool, Input table) {
  const TableRow *rows = table.data;
  size_t row_count = table.bytes / sizeof *rows;
  linear->updates = malloc((row_count + 1) * sizeof(Update));
  REQUIRE(linear->updates, "Failed to allocate memory for the updates.");
  bool fits = true;
  for (const TableRow *row = rows; fits && row < rows + row_count; row++) {
    size_t number = (size_t)row->matrix + 1;
    if (number != node->adapted_weights && number != node->adapted_gate) continue;
    Update *update = &linear->updates[linear->update_count++];
    fits = read_update(linear, row, pool, update);
    update->is_of_gate = number == node->adapted_gate;
  }
  bool has_run = fits && run_updated_linear(chosen_set, &run->threads, linear);
  free(linear->updates);
  REQUIRE(fits, "An adapter's update does not fit its matrix.");
  REQUIRE(has_run, "Failed to allocate memory for the activations.");
  return NULL;
}
