// A plugin execution provider with an NPU that does not exist. It compiles chains of float32
// operators with static shapes into a program, which is also what its EPContext nodes hold.
// virtual-npu.ts builds it, and describes the plan that makes it misbehave.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "onnxruntime_c_api.h"

#define PROVIDER "VirtualNpuExecutionProvider"
#define VENDOR "Stagecoach"
#define VENDOR_ID 0x57a6
#define MAX_RANK 8
#define MAX_NAME 256
#define MAX_STEPS 16
#define MAX_SLOTS (5 * MAX_STEPS)

static const OrtApi *api;
static const OrtEpApi *ep_api;

/** For calls that fail only if this file misuses them. */
static void must(OrtStatus *status) {
  if (!status) return;
  fprintf(stderr, "virtual NPU: %s\n", api->GetErrorMessage(status));
  abort();
}

// The plan

static struct {
  int decline, wrong_numbers, crash_on_load, crash_on_compile, driver, hidden_driver;
  int lose_at_run, crash_at_run, run_delay_ms, compile_delay_ms, compile_mib, takes_quantized, wrong_at_width;
} plan;

static FILE *open_beside_library(const char *suffix, const char *mode) {
  Dl_info library;
  char file[4096];
  dladdr(&plan, &library);
  snprintf(file, sizeof file, "%s%s", library.dli_fname, suffix);
  return fopen(file, mode);
}

static void read_plan(void) {
  FILE *file = open_beside_library(".plan", "r");
  char key[32];
  int value;
  if (!file) return;
  while (fscanf(file, "%31s %d", key, &value) == 2) {
#define READ(field) if (!strcmp(key, #field)) plan.field = value
    READ(decline);
    READ(wrong_numbers);
    READ(crash_on_load);
    READ(crash_on_compile);
    READ(driver);
    READ(hidden_driver);
    READ(lose_at_run);
    READ(crash_at_run);
    READ(run_delay_ms);
    READ(compile_delay_ms);
    READ(compile_mib);
    READ(wrong_at_width);
    READ(takes_quantized);
  }
  fclose(file);
}

static void log_event(const char *event) {
  FILE *file = open_beside_library(".log", "a");
  if (!file) return;
  fprintf(file, "%s\n", event);
  fclose(file);
}

/** Dies as a faulty driver does, but leaves no core file. */
static void crash(void) {
  prctl(PR_SET_DUMPABLE, 0);
  signal(SIGSEGV, SIG_DFL);
  raise(SIGSEGV);
}

// Reading a graph

typedef struct {
  char name[MAX_NAME];
  size_t rank, count;
  int64_t dims[MAX_RANK];
  bool is_constant;
  /** Where a constant starts in the program's weights; or, in a shared context, its file's number. */
  size_t offset;
} Slot;

typedef struct {
  size_t count;
  const OrtValueInfo *items[MAX_SLOTS];
} Ports;

static Ports inputs_of(const OrtNode *node) {
  Ports ports;
  must(api->Node_GetNumInputs(node, &ports.count));
  must(api->Node_GetInputs(node, ports.items, MAX_SLOTS));
  return ports;
}

static Ports outputs_of(const OrtNode *node) {
  Ports ports;
  must(api->Node_GetNumOutputs(node, &ports.count));
  must(api->Node_GetOutputs(node, ports.items, MAX_SLOTS));
  return ports;
}

/** The caller frees the array. It is in topological order. */
static const OrtNode **nodes_of(const OrtGraph *graph, size_t *count) {
  must(api->Graph_GetNumNodes(graph, count));
  const OrtNode **nodes = calloc(*count + 1, sizeof *nodes);
  must(api->Graph_GetNodes(graph, nodes, *count));
  return nodes;
}

static const char *name_of(const OrtValueInfo *value) {
  const char *name;
  must(api->GetValueInfoName(value, &name));
  return name;
}

static bool is_op(const OrtNode *node, const char *wanted) {
  const char *type;
  must(api->Node_GetOperatorType(node, &type));
  return !strcmp(type, wanted);
}

/** Copies an attribute into `out` if it is there and fits. Returns its size, or 0 without it. */
static size_t read_attribute(const OrtNode *node, const char *name, OrtOpAttrType type, void *out,
                             size_t capacity) {
  const OrtOpAttr *attribute = NULL;
  size_t size = 0;
  api->ReleaseStatus(api->Node_GetAttributeByName(node, name, &attribute));
  if (attribute) api->ReleaseStatus(api->ReadOpAttr(attribute, type, out, capacity, &size));
  return size;
}

/** False unless the value is float32 with a static shape, or `may_be_bytes`. Four bytes count as one float. */
static bool describe(const OrtValueInfo *value, Slot *slot, bool may_be_bytes) {
  const OrtTypeInfo *type = NULL;
  const OrtTensorTypeAndShapeInfo *tensor = NULL;
  ONNXTensorElementDataType element;
  if (!value || strlen(name_of(value)) >= MAX_NAME) return false;
  api->ReleaseStatus(api->GetValueInfoTypeInfo(value, &type));
  if (type) must(api->CastTypeInfoToTensorInfo(type, &tensor));
  if (!tensor || !api->TensorTypeAndShape_HasShape(tensor)) return false;
  must(api->GetTensorElementType(tensor, &element));
  must(api->GetDimensionsCount(tensor, &slot->rank));
  bool is_bytes = may_be_bytes && element == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
  if (!(is_bytes || element == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) || slot->rank > MAX_RANK) return false;
  must(api->GetDimensions(tensor, slot->dims, slot->rank));
  must(api->ValueInfo_IsConstantInitializer(value, &slot->is_constant));
  strcpy(slot->name, name_of(value));
  slot->count = 1;
  for (size_t axis = 0; axis < slot->rank; axis++) {
    if (slot->dims[axis] <= 0) return false;
    slot->count *= slot->dims[axis];
  }
  if (is_bytes && slot->count % 4) return false;
  if (is_bytes) slot->count /= 4;
  return true;
}

typedef enum { UNSUPPORTED, MATMUL, MATMUL_TRANSPOSED, MATMUL_QUANTIZED, ADD, MUL, RELU } Op;

/** Whether broadcasting `part` to the shape of `whole` just repeats it. */
static bool repeats_into(const Slot *part, const Slot *whole) {
  size_t count = 1;
  for (size_t back = 1; back <= part->rank; back++) {
    if (part->dims[part->rank - back] != whole->dims[whole->rank - back]) break;
    count *= part->dims[part->rank - back];
  }
  return count == part->count;
}

/** Its inputs are the activations, and as constants the levels, the scales and perhaps packed zero points. */
static bool is_quantized_product(const OrtNode *node) {
  if (!plan.takes_quantized || !is_op(node, "MatMulNBits")) return false;
  Ports inputs = inputs_of(node);
  Slot slot;
  for (size_t at = 0; at < inputs.count; at++) {
    if (at > 3 || !describe(inputs.items[at], &slot, at % 2) || (at > 0 && !slot.is_constant)) return false;
  }
  return describe(outputs_of(node).items[0], &slot, false);
}

static Op op_of(const OrtNode *node) {
  if (is_quantized_product(node)) return MATMUL_QUANTIZED;
  // The runtime turns MatMul and Add into Gemm before any provider sees them.
  bool is_product = is_op(node, "MatMul") || is_op(node, "Gemm");
  if (!is_product && !is_op(node, "Add") && !is_op(node, "Mul") && !is_op(node, "Relu")) {
    return UNSUPPORTED;
  }
  Ports inputs = inputs_of(node);
  Slot in[3], out;
  if (!describe(outputs_of(node).items[0], &out, false)) return UNSUPPORTED;
  for (size_t index = 0; index < inputs.count; index++) {
    if (!describe(inputs.items[index], &in[index], false)) return UNSUPPORTED;
    bool is_factor = is_product && index < 2;
    if (!is_factor && !repeats_into(&in[index], &out)) return UNSUPPORTED;
  }
  if (!is_product) return is_op(node, "Add") ? ADD : is_op(node, "Mul") ? MUL : RELU;
  float alpha = 1, beta = 1;
  int64_t transposes_left = 0, transposes_right = 0;
  read_attribute(node, "alpha", ORT_OP_ATTR_FLOAT, &alpha, sizeof alpha);
  read_attribute(node, "beta", ORT_OP_ATTR_FLOAT, &beta, sizeof beta);
  read_attribute(node, "transA", ORT_OP_ATTR_INT, &transposes_left, sizeof(int64_t));
  read_attribute(node, "transB", ORT_OP_ATTR_INT, &transposes_right, sizeof(int64_t));
  if (!in[1].is_constant || in[1].rank != 2 || alpha != 1 || beta != 1 || transposes_left) {
    return UNSUPPORTED;
  }
  return transposes_right ? MATMUL_TRANSPOSED : MATMUL;
}

static bool is_our_context(const OrtNode *node) {
  char source[64] = {0};
  if (!is_op(node, "EPContext")) return false;
  read_attribute(node, "source", ORT_OP_ATTR_STRING, source, sizeof source - 1);
  return !strcmp(source, PROVIDER);
}

// Compiling

typedef struct {
  Op op;
  size_t input_count, inputs[4], output;
  int64_t bits, group_size;
} Step;

/** It holds no pointers, so its bytes are its stored form. */
typedef struct {
  size_t bytes;
  int driver, hidden_driver;
  /** In a shared context, the weights lie in files whose paths start with this. */
  char stored_at[1024];
  size_t slot_count, step_count, weight_count;
  Slot slots[MAX_SLOTS];
  Step steps[MAX_STEPS];
  float weights[];
} Program;

static size_t slot_named(const Program *program, const char *name) {
  size_t index = 0;
  while (index < program->slot_count && strcmp(program->slots[index].name, name)) index++;
  return index;
}

/** Gives a value a slot unless it has one. A constant is copied in, which moves the program. */
static size_t add_slot(Program **growing, const OrtValueInfo *value) {
  Program *program = *growing;
  size_t index = slot_named(program, name_of(value));
  if (index < program->slot_count) return index;
  Slot *slot = &program->slots[program->slot_count++];
  describe(value, slot, true);
  if (!slot->is_constant) return index;
  const OrtValue *constant;
  const void *data;
  size_t bytes = slot->count * sizeof(float), offset = program->weight_count;
  must(api->ValueInfo_GetInitializerValue(value, &constant));
  must(api->GetTensorData(constant, &data));
  slot->offset = offset;
  program->weight_count += slot->count;
  program->bytes += bytes;
  *growing = realloc(program, program->bytes);
  memcpy((*growing)->weights + offset, data, bytes);
  return index;
}

static Program *build_program(const OrtNode **nodes, size_t count) {
  Program *program = calloc(1, sizeof *program);
  program->bytes = sizeof *program;
  program->driver = plan.driver;
  program->hidden_driver = plan.hidden_driver;
  for (size_t index = 0; index < count; index++) {
    Ports inputs = inputs_of(nodes[index]);
    Step step = {.op = op_of(nodes[index]), .input_count = inputs.count};
    read_attribute(nodes[index], "bits", ORT_OP_ATTR_INT, &step.bits, sizeof(int64_t));
    read_attribute(nodes[index], "block_size", ORT_OP_ATTR_INT, &step.group_size, sizeof(int64_t));
    for (size_t input = 0; input < inputs.count; input++) {
      step.inputs[input] = add_slot(&program, inputs.items[input]);
    }
    step.output = add_slot(&program, outputs_of(nodes[index]).items[0]);
    program->steps[program->step_count++] = step;
  }
  return program;
}

static OrtStatus *read_program(const OrtNode *node, Program **out) {
  size_t bytes = read_attribute(node, "ep_cache_context", ORT_OP_ATTR_STRING, NULL, 0);
  Program *program = calloc(1, sizeof *program + bytes);
  read_attribute(node, "ep_cache_context", ORT_OP_ATTR_STRING, program, bytes);
  const char *fault = NULL;
  if (bytes < sizeof *program || program->bytes != bytes) {
    fault = "The compiled graph is damaged.";
  } else if (program->driver != plan.driver || program->hidden_driver != plan.hidden_driver) {
    fault = "The graph was compiled by another driver.";
  }
  if (!fault) return *out = program, NULL;
  free(program);
  log_event("refusal");
  return api->CreateStatus(ORT_INVALID_GRAPH, fault);
}

static OrtNode *context_node(const OrtNode *fused, const Program *program) {
  Ports inputs = inputs_of(fused), outputs = outputs_of(fused);
  const char *name, *input_names[MAX_SLOTS], *output_names[MAX_SLOTS];
  for (size_t at = 0; at < inputs.count; at++) input_names[at] = name_of(inputs.items[at]);
  for (size_t at = 0; at < outputs.count; at++) output_names[at] = name_of(outputs.items[at]);
  const int64_t yes = 1;
  OrtOpAttr *attributes[4];
  OrtNode *node;
  must(api->Node_GetName(fused, &name));
  must(api->CreateOpAttr("ep_cache_context", program, program->bytes, ORT_OP_ATTR_STRING,
                         &attributes[0]));
  must(api->CreateOpAttr("source", PROVIDER, strlen(PROVIDER), ORT_OP_ATTR_STRING, &attributes[1]));
  must(api->CreateOpAttr("embed_mode", &yes, 1, ORT_OP_ATTR_INT, &attributes[2]));
  must(api->CreateOpAttr("main_context", &yes, 1, ORT_OP_ATTR_INT, &attributes[3]));
  must(api->GetModelEditorApi()->CreateNode("EPContext", "com.microsoft", name, input_names,
                                            inputs.count, output_names, outputs.count, attributes,
                                            4, &node));
  return node;
}

// Sharing

static FILE *open_stored(const Program *program, const Slot *slot, const char *mode) {
  char file[sizeof program->stored_at + 32];
  snprintf(file, sizeof file, "%s/%zx.bin", program->stored_at, slot->offset);
  return fopen(file, mode);
}

/** Moves the weights to files that are named by their contents, so that equal ones are stored once. */
static Program *store_weights(Program *own, const char *folder) {
  Program *program = memcpy(malloc(sizeof *own), own, sizeof *own);
  program->bytes = sizeof *program;
  snprintf(program->stored_at, sizeof program->stored_at, "%s", folder);
  for (size_t at = 0; at < program->slot_count; at++) {
    Slot *slot = &program->slots[at];
    if (!slot->is_constant) continue;
    const uint32_t *words = (const uint32_t *)(own->weights + slot->offset);
    slot->offset = slot->count;
    for (size_t k = 0; k < slot->count; k++) slot->offset = (slot->offset ^ words[k]) * 0x100000001b3;
    FILE *file = open_stored(program, slot, "wx");
    if (!file) continue;
    fwrite(words, sizeof *words, slot->count, file);
    fclose(file);
  }
  free(own);
  return program;
}

/** A constant that programs of several sessions read. */
typedef struct Shared {
  struct Shared *next;
  size_t number, users;
  float values[];
} Shared;

static Shared *all_shared;

/** Null if its file is missing or short. */
static Shared *share(const Program *program, const Slot *slot) {
  Shared *one = all_shared;
  while (one && one->number != slot->offset) one = one->next;
  if (one) return one->users++, one;
  FILE *file = open_stored(program, slot, "r");
  if (!file) return NULL;
  one = malloc(sizeof *one + slot->count * sizeof(float));
  *one = (Shared){all_shared, slot->offset, 1};
  bool is_whole = fread(one->values, sizeof(float), slot->count, file) == slot->count;
  fclose(file);
  if (is_whole) return all_shared = one;
  free(one);
  return NULL;
}

static void unshare_constant(Shared *one) {
  if (!one || --one->users) return;
  Shared **link = &all_shared;
  while (*link != one) link = &(*link)->next;
  *link = one->next;
  free(one);
}

// Running

typedef struct {
  OrtNodeComputeInfo base;
  Program *program;
  size_t input_count, output_count, inputs[MAX_SLOTS], outputs[MAX_SLOTS];
  /** In a shared context, these take the place of the program's own weights. */
  Shared *shared[MAX_SLOTS];
} Kernel;

/** Runs of all this process's sessions. */
static int runs;

static int level_at(const uint8_t *levels, size_t at, int bits) {
  return bits == 8 ? levels[at] : (levels[at / 2] >> (at % 2 * 4)) & 15;
}

static void multiply_quantized(const Program *program, const Step *step, float **data) {
  const Slot *left = &program->slots[step->inputs[0]];
  const float *a = data[step->inputs[0]], *scales = data[step->inputs[2]];
  const uint8_t *levels = (const uint8_t *)data[step->inputs[1]];
  const uint8_t *zeros = step->input_count > 3 ? (const uint8_t *)data[step->inputs[3]] : NULL;
  size_t depth = left->dims[left->rank - 1], rows = left->count / depth, size = step->group_size;
  size_t width = program->slots[step->output].count / rows, groups = (depth + size - 1) / size;
  int bits = step->bits;
  float weights[groups * size];
  for (size_t column = 0; column < width; column++) {
    for (size_t group = 0; group < groups; group++) {
      int zero = zeros ? level_at(zeros + column * ((groups * bits + 7) / 8), group, bits) : 1 << (bits - 1);
      size_t index = column * groups + group;
      for (size_t k = 0; k < size; k++) {
        weights[group * size + k] = (level_at(levels, index * size + k, bits) - zero) * scales[index];
      }
    }
    for (size_t row = 0; row < rows; row++) {
      float sum = 0;
      for (size_t k = 0; k < depth; k++) sum += a[row * depth + k] * weights[k];
      data[step->output][row * width + column] = sum;
    }
  }
}

static void run_step(const Program *program, const Step *step, float **data) {
  if (step->op == MATMUL_QUANTIZED) return multiply_quantized(program, step, data);
  const Slot *left = &program->slots[step->inputs[0]], *right = &program->slots[step->inputs[1]];
  const float *a = data[step->inputs[0]], *b = data[step->inputs[1]];
  float *out = data[step->output];
  const Slot *result = &program->slots[step->output];
  size_t count = result->count;
  bool is_too_wide = plan.wrong_at_width && result->rank && result->dims[result->rank - 1] >= plan.wrong_at_width;
  for (size_t at = 0; at < count; at++) {
    if (step->op == RELU) {
      out[at] = a[at] > 0 ? a[at] : 0;
    } else if (step->op == ADD) {
      out[at] = a[at % left->count] + b[at % right->count];
    } else if (step->op == MUL) {
      out[at] = a[at % left->count] * b[at % right->count];
    } else {
      size_t depth = left->dims[left->rank - 1], width = right->count / depth;
      size_t row = at / width, column = at % width, bias = step->inputs[2];
      double sum = step->input_count == 3 ? data[bias][at % program->slots[bias].count] : 0;
      for (size_t k = 0; k < depth; k++) {
        sum += a[row * depth + k] * b[step->op == MATMUL ? k * width + column : column * depth + k];
      }
      out[at] = sum;
    }
    if (plan.wrong_numbers) out[at] = out[at] * 1.5f + 1;
    if (is_too_wide) out[at] = 0;
  }
}

static OrtStatus *compute(OrtNodeComputeInfo *self, void *state, OrtKernelContext *context) {
  Kernel *kernel = (Kernel *)self;
  Program *program = kernel->program;
  float *data[MAX_SLOTS] = {0}, *scratch[MAX_SLOTS] = {0};
  if (plan.crash_at_run && runs >= plan.crash_at_run) crash();
  if (plan.lose_at_run && runs >= plan.lose_at_run) {
    return api->CreateStatus(ORT_EP_FAIL, "887A0005 The device instance has been suspended.");
  }
  for (size_t at = 0; at < kernel->input_count; at++) {
    const OrtValue *value;
    must(api->KernelContext_GetInput(context, at, &value));
    must(api->GetTensorData(value, (const void **)&data[kernel->inputs[at]]));
  }
  for (size_t at = 0; at < kernel->output_count; at++) {
    const Slot *slot = &program->slots[kernel->outputs[at]];
    OrtValue *value;
    must(api->KernelContext_GetOutput(context, at, slot->dims, slot->rank, &value));
    must(api->GetTensorMutableData(value, (void **)&data[kernel->outputs[at]]));
  }
  for (size_t at = 0; at < program->slot_count; at++) {
    const Slot *slot = &program->slots[at];
    if (kernel->shared[at]) data[at] = kernel->shared[at]->values;
    else if (slot->is_constant) data[at] = program->weights + slot->offset;
    if (!data[at]) data[at] = scratch[at] = malloc(slot->count * sizeof(float));
  }
  for (size_t at = 0; at < program->step_count; at++) run_step(program, &program->steps[at], data);
  for (size_t at = 0; at < program->slot_count; at++) free(scratch[at]);
  return NULL;
}

static OrtStatus *create_state(OrtNodeComputeInfo *self, OrtNodeComputeContext *context,
                               void **state) {
  *state = NULL;
  return NULL;
}

static void release_state(OrtNodeComputeInfo *self, void *state) {}

static OrtNodeComputeInfo *kernel_for(const OrtNode *fused, Program *program) {
  Ports inputs = inputs_of(fused), outputs = outputs_of(fused);
  Kernel *kernel = malloc(sizeof *kernel);
  *kernel = (Kernel){
      {ORT_API_VERSION, create_state, compute, release_state}, program, inputs.count, outputs.count};
  for (size_t at = 0; at < inputs.count; at++) {
    kernel->inputs[at] = slot_named(program, name_of(inputs.items[at]));
  }
  for (size_t at = 0; at < outputs.count; at++) {
    kernel->outputs[at] = slot_named(program, name_of(outputs.items[at]));
  }
  return &kernel->base;
}

static OrtStatus *load_weights(Kernel *kernel) {
  const Program *program = kernel->program;
  for (size_t at = 0; at < program->slot_count; at++) {
    const Slot *slot = &program->slots[at];
    if (slot->is_constant && !(kernel->shared[at] = share(program, slot))) {
      return api->CreateStatus(ORT_INVALID_GRAPH, "The shared context is damaged.");
    }
  }
  return NULL;
}

// The provider

typedef struct {
  OrtEp base;
  bool writes_context;
  /** Set if it compiles into a shared context. */
  char shared_folder[1024];
} Provider;

/** The runtime fuses a group only if its later nodes wait for nothing outside it. */
static bool follows(const OrtNode *node, const OrtNode **group, size_t count) {
  Ports inputs = inputs_of(node);
  for (size_t input = 0; input < inputs.count; input++) {
    bool is_ready;
    must(api->ValueInfo_IsConstantInitializer(inputs.items[input], &is_ready));
    for (size_t at = 0; at < count; at++) {
      is_ready |= !strcmp(name_of(inputs.items[input]), name_of(outputs_of(group[at]).items[0]));
    }
    if (!is_ready) return false;
  }
  return true;
}

static OrtStatus *get_capability(OrtEp *self, const OrtGraph *graph, OrtEpGraphSupportInfo *info) {
  if (plan.decline) return NULL;
  const OrtNodeFusionOptions options = {ORT_API_VERSION, .drop_constant_initializers = true};
  size_t count;
  const OrtNode **nodes = nodes_of(graph, &count);
  for (size_t first = 0, size; first < count; first += size) {
    const OrtNode **group = nodes + first;
    size = 1;
    if (op_of(*group)) {
      while (size < MAX_STEPS && first + size < count && op_of(group[size]) &&
             follows(group[size], group, size)) {
        size++;
      }
    } else if (!is_our_context(*group)) {
      continue;
    }
    must(ep_api->EpGraphSupportInfo_AddNodesToFuse(info, group, size, &options));
  }
  free(nodes);
  return NULL;
}

/** Takes the time and the memory that the plan gives a compiler. */
static void labour(void) {
  size_t bytes = (size_t)plan.compile_mib << 20;
  volatile char *held = malloc(bytes + 1);
  for (size_t at = 0; at < bytes; at += 4096) held[at] = 1;
  usleep(plan.compile_delay_ms * 1000);
  free((void *)held);
  if (plan.crash_on_compile) crash();
}

static OrtStatus *compile(OrtEp *self, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **kernels, OrtNode **context_nodes) {
  bool has_compiled = false;
  for (size_t index = 0; index < count; index++) {
    size_t size;
    const OrtNode **nodes = nodes_of(graphs[index], &size);
    Program *program = NULL;
    OrtStatus *refusal = NULL;
    if (is_our_context(nodes[0])) {
      refusal = read_program(nodes[0], &program);
    } else {
      program = build_program(nodes, size);
      has_compiled = true;
      const char *folder = ((Provider *)self)->shared_folder;
      if (*folder) program = store_weights(program, folder);
    }
    free(nodes);
    if (refusal) return refusal;
    kernels[index] = kernel_for(fused[index], program);
    if (((Provider *)self)->writes_context) context_nodes[index] = context_node(fused[index], program);
    if (*program->stored_at && (refusal = load_weights((Kernel *)kernels[index]))) return refusal;
  }
  log_event(has_compiled ? "compile" : "reuse");
  if (has_compiled) labour();
  return NULL;
}

static void release_kernels(OrtEp *self, OrtNodeComputeInfo **kernels, size_t count) {
  for (size_t index = 0; index < count; index++) {
    Kernel *kernel = (Kernel *)kernels[index];
    if (!kernel) continue;
    for (size_t at = 0; at < MAX_SLOTS; at++) unshare_constant(kernel->shared[at]);
    free(kernel->program);
    free(kernel);
  }
}

static OrtStatus *start_run(OrtEp *self, const OrtRunOptions *options) {
  runs++;
  log_event("run");
  usleep(plan.run_delay_ms * 1000);
  return NULL;
}

static const char *provider_name(const OrtEp *self) { return PROVIDER; }

// The factory

typedef struct {
  OrtEpFactory base;
  OrtHardwareDevice *npu;
} Factory;

static const char *factory_name(const OrtEpFactory *self) { return PROVIDER; }
static const char *factory_vendor(const OrtEpFactory *self) { return VENDOR; }
static uint32_t factory_vendor_id(const OrtEpFactory *self) { return VENDOR_ID; }
static const char *factory_version(const OrtEpFactory *self) { return "1.0.0"; }
static bool is_stream_aware(const OrtEpFactory *self) { return false; }

static OrtStatus *no_data_transfer(OrtEpFactory *self, OrtDataTransferImpl **transfer) {
  *transfer = NULL;
  return NULL;
}

static OrtStatus *get_devices(OrtEpFactory *self, const OrtHardwareDevice *const *real,
                              size_t real_count, OrtEpDevice **devices, size_t capacity,
                              size_t *count) {
  Factory *factory = (Factory *)self;
  OrtKeyValuePairs *hardware, *software;
  char driver[32];
  snprintf(driver, sizeof driver, "%d.0", plan.driver);
  api->CreateKeyValuePairs(&hardware);
  api->AddKeyValuePair(hardware, "Description", "Virtual NPU");
  api->CreateKeyValuePairs(&software);
  api->AddKeyValuePair(software, "os_driver_version", driver);
  must(ep_api->CreateHardwareDevice(OrtHardwareDeviceType_NPU, VENDOR_ID, 1, VENDOR, hardware,
                                    &factory->npu));
  must(ep_api->CreateEpDevice(self, factory->npu, software, NULL, devices));
  api->ReleaseKeyValuePairs(hardware);
  api->ReleaseKeyValuePairs(software);
  *count = 1;
  return NULL;
}

static bool is_set(const OrtSessionOptions *options, const char *key) {
  char value[8] = "";
  size_t size = sizeof value;
  api->ReleaseStatus(api->GetSessionConfigEntry(options, key, value, &size));
  return !strcmp(value, "1");
}

static OrtStatus *create_provider(OrtEpFactory *self, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t count,
                                  const OrtSessionOptions *options, const OrtLogger *logger,
                                  OrtEp **out) {
  Provider *provider = calloc(1, sizeof *provider);
  provider->base = (OrtEp){
      .ort_version_supported = ORT_API_VERSION,
      .GetName = provider_name,
      .GetCapability = get_capability,
      .Compile = compile,
      .ReleaseNodeComputeInfos = release_kernels,
      .OnRunStart = start_run,
  };
  provider->writes_context = is_set(options, "ep.context_enable");
  if (provider->writes_context && is_set(options, "ep.share_ep_contexts")) {
    size_t size = sizeof provider->shared_folder;
    must(api->GetSessionConfigEntry(options, "ep.context_file_path", provider->shared_folder, &size));
    *strrchr(provider->shared_folder, '/') = 0;
  }
  *out = &provider->base;
  return NULL;
}

static void release_provider(OrtEpFactory *self, OrtEp *provider) { free(provider); }

OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *base, const OrtLogger *logger,
                             OrtEpFactory **factories, size_t capacity, size_t *count) {
  api = base->GetApi(ORT_API_VERSION);
  ep_api = api->GetEpApi();
  read_plan();
  if (plan.crash_on_load) crash();
  Factory *factory = calloc(1, sizeof *factory);
  factory->base = (OrtEpFactory){
      .ort_version_supported = ORT_API_VERSION,
      .GetName = factory_name,
      .GetVendor = factory_vendor,
      .GetVendorId = factory_vendor_id,
      .GetVersion = factory_version,
      .GetSupportedDevices = get_devices,
      .CreateEp = create_provider,
      .ReleaseEp = release_provider,
      .CreateDataTransfer = no_data_transfer,
      .IsStreamAware = is_stream_aware,
  };
  factories[0] = &factory->base;
  *count = 1;
  return NULL;
}

OrtStatus *ReleaseEpFactory(OrtEpFactory *self) {
  ep_api->ReleaseHardwareDevice(((Factory *)self)->npu);
  free(self);
  return NULL;
}
