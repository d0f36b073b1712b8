// What the custom operators share: a node, one run of it, and the checks of its inputs.
#pragma once

#include <onnxruntime_c_api.h>

#include "experts.h"

/** No attribute is larger, so no product of two or three of them overflows. */
enum { MOST_SIZE = 1 << 24, MOST_HEADS = 1 << 10, MOST_RANK = 8, MOST_INPUTS = 32 };

extern const OrtApi *api;
extern const InstructionSet *chosen_set;

typedef struct {
  /** Null for an optional input that is left out. */
  void *data;
  size_t bytes;
} Input;

/** One run of one node. */
typedef struct {
  OrtKernelContext *context;
  Threads threads;
  Input inputs[MOST_INPUTS];
  /** The shape of the first input. The output has the same, but for its last size. */
  int64_t shape[MOST_RANK];
  size_t rank, width;
} Run;

typedef struct {
  const struct Operator *operator;
  /** What its attributes say. A run copies this, and adds its tensors. */
  union {
    Linear linear;
    Experts experts;
    Attention attention;
    Convolution convolution;
    DeltaRule rule;
  };
  /** Of a Linear: the numbers, from 1 on, that its matrices have in the table of updates. */
  size_t adapted_weights, adapted_gate;
} Node;

typedef struct Operator {
  OrtCustomOp callbacks;
  const char *name;
  /** A letter for each input's type: float, uint8, int32, long or half. Only the first is required.
   */
  const char *inputs;
  bool (*read_attributes)(const OrtKernelInfo *info, Node *node);
  OrtStatus *(*run)(const Node *node, Run *run);
} Operator;

/** Runs a Linear with those updates of the table that are for its matrices. */
OrtStatus *run_with_updates(const Node *node, Run *run, Linear *linear, Input pool, Input table);

/** A matrix's inputs. A float32 matrix takes the place of the scales. */
enum { LEVELS, SCALES, ZERO_POINTS, FLOAT_ZERO_POINTS, BIAS, MATRIX_INPUTS };

/** False unless the inputs have the sizes that the product calls for. */
bool read_matrix(const Linear *linear, const Input *own, Matrix *matrix);

bool read_experts(const OrtKernelInfo *info, Node *node);
OrtStatus *run_experts_node(const Node *node, Run *run);

#define TRY(call) \
  do { \
    OrtStatus *status_ = call; \
    if (status_) return status_; \
  } while (false)

#define REQUIRE(condition, message) \
  TRY((condition) ? NULL : api->CreateStatus(ORT_INVALID_ARGUMENT, message))

/** 0 if the node lacks it. SIZE_MAX if it is out of range. */
static inline size_t size_attribute(const OrtKernelInfo *info, const char *name) {
  int64_t value = 0;
  api->ReleaseStatus(api->KernelInfoGetAttribute_int64(info, name, &value));
  return value >= 0 && value <= INT32_MAX ? (size_t)value : SIZE_MAX;
}

static inline float float_attribute(const OrtKernelInfo *info, const char *name) {
  float value = 0;
  api->ReleaseStatus(api->KernelInfoGetAttribute_float(info, name, &value));
  return value;
}

static inline bool is_within(size_t value, size_t first, size_t last) {
  return value >= first && value <= last;
}

/**
 * Sets the format of a product whose depth and columns are set: the `tiled` one, or if that is 0,
 * the one with these bits. False if anything is out of range.
 */
bool set_format(Linear *linear, size_t tiled, size_t bits, size_t group_size);

static inline bool has_bytes(Input input, size_t bytes) {
  return input.data && input.bytes == bytes;
}
static inline bool may_have_bytes(Input input, size_t bytes) {
  return !input.data || input.bytes == bytes;
}

static inline OrtStatus *make_output(Run *run, size_t width, float **output) {
  OrtValue *value;
  run->shape[run->rank - 1] = (int64_t)width;
  TRY(api->KernelContext_GetOutput(run->context, 0, run->shape, run->rank, &value));
  REQUIRE(value, "The node has no output.");
  return api->GetTensorMutableData(value, (void **)output);
}
