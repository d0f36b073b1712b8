// The operator Experts. As in operators.c, each run checks every size against its tensors.
#include "operators.h"

/** Each of the three stacks has a matrix's inputs. */
enum { X, NORM_WEIGHT, RESIDUAL, LOGITS, SHARE_SCALES, STACKS };

#define READ_STACK(info, linear, name) \
  ((linear)->depth = size_attribute(info, name "_K"), \
   (linear)->columns = size_attribute(info, name "_N"), \
   set_format(linear, size_attribute(info, name "_format"), size_attribute(info, name "_bits"), \
              size_attribute(info, name "_block_size")))

bool read_experts(const OrtKernelInfo *info, Node *node) {
  Experts *experts = &node->experts;
  Linear *gate = &experts->gate, *up = &experts->up, *down = &experts->down;
  experts->count = size_attribute(info, "count");
  experts->chosen = size_attribute(info, "chosen");
  experts->renormalizes = size_attribute(info, "renormalizes") != 0;
  size_t activation = size_attribute(info, "activation");
  up->activation = (Activation)activation;
  up->alpha = float_attribute(info, "alpha");
  up->limit = float_attribute(info, "limit");
  up->epsilon = float_attribute(info, "epsilon");
  down->rounds = size_attribute(info, "rounds") != 0;
  return READ_STACK(info, gate, "gate") && READ_STACK(info, up, "up") &&
         READ_STACK(info, down, "down") && gate->depth == up->depth &&
         gate->columns == up->columns && down->depth == up->columns &&
         activation < ACTIVATION_COUNT && is_within(experts->count, 1, MOST_EXPERTS) &&
         is_within(experts->chosen, 1, least(experts->count, MOST_CHOSEN));
}

/** Each of a stack's inputs must be `count` times that of one matrix. */
static bool read_stack(Linear *linear, const Input *inputs, size_t count) {
  Input first[MATRIX_INPUTS];
  for (size_t at = 0; at < MATRIX_INPUTS; at++) {
    if (inputs[at].bytes % count != 0) return false;
    first[at] = (Input){inputs[at].data, inputs[at].bytes / count};
  }
  return read_matrix(linear, first, &linear->weights);
}

OrtStatus *run_experts_node(const Node *node, Run *run) {
  Experts experts = node->experts;
  Linear *up = &experts.up, *down = &experts.down;
  const Input *inputs = run->inputs;
  size_t count = experts.count, rows = inputs[X].bytes / sizeof(float) / up->depth;
  REQUIRE(run->width == up->depth && rows <= MOST_SIZE &&
              has_bytes(inputs[LOGITS], rows * count * sizeof(float)),
          "The input or the router's logits do not fit the experts.");
  REQUIRE(read_stack(&experts.gate, inputs + STACKS, count) &&
              read_stack(up, inputs + STACKS + MATRIX_INPUTS, count) &&
              read_stack(down, inputs + STACKS + 2 * MATRIX_INPUTS, count) &&
              may_have_bytes(inputs[NORM_WEIGHT], up->depth * sizeof(float)) &&
              may_have_bytes(inputs[SHARE_SCALES], count * sizeof(float)),
          "A weight does not have the size that the node's attributes call for.");
  REQUIRE(may_have_bytes(inputs[RESIDUAL], rows * down->columns * sizeof(float)),
          "The residual does not have the output's size.");
  experts.rows = rows;
  experts.logits = inputs[LOGITS].data;
  experts.scales = inputs[SHARE_SCALES].data;
  up->input = inputs[X].data;
  up->norm_weight = inputs[NORM_WEIGHT].data;
  down->residual = inputs[RESIDUAL].data;
  TRY(make_output(run, down->columns, &down->output));
  REQUIRE(run_experts(chosen_set, &run->threads, &experts),
          "Failed to allocate memory for the activations.");
  return NULL;
}
