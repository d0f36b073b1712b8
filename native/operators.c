// The kernels as ONNX Runtime's custom operators, in the domain "stagecoach".
//
// models/lower/kernels.ts checks a graph before it puts these in. But a peer chooses the graph and
// its inputs, so each run checks every size again, against the tensors that it really has.
#include "operators.h"

#include <stdlib.h>

const OrtApi *api;
const InstructionSet *chosen_set;
static size_t thread_count;

// Linear

enum {
  X,
  NORM_WEIGHT,
  RESIDUAL,
  WEIGHTS,
  GATE = WEIGHTS + MATRIX_INPUTS,
  UPDATE_POOL = GATE + MATRIX_INPUTS,
  UPDATE_TABLE
};

bool set_format(Linear *linear, size_t tiled, size_t bits, size_t group_size) {
  Format format = BITS_2;
  while (format <= FLOAT_32 && bits_of(format) != bits) format++;
  if (tiled ? !is_within(tiled, FLOAT_16, FORMAT_COUNT - 1) : is_tiled(format)) return false;
  linear->format = tiled ? (Format)tiled : format;
  linear->group_size = linear->format < FLOAT_32 ? group_size : group_size_of(linear->format);
  return is_within(linear->depth, 1, MOST_SIZE) && is_within(linear->columns, 1, MOST_SIZE) &&
         is_within(linear->group_size, LEAST_GROUP, MOST_GROUP) &&
         __builtin_popcountll(linear->group_size) == 1 &&
         (!tiled || linear->depth % LAYOUTS[tiled].weights == 0);
}

static bool read_linear(const OrtKernelInfo *info, Node *node) {
  Linear *linear = &node->linear;
  linear->depth = size_attribute(info, "K");
  linear->columns = size_attribute(info, "N");
  linear->epsilon = float_attribute(info, "epsilon");
  linear->rounds = size_attribute(info, "rounds") != 0;
  node->adapted_weights = size_attribute(info, "adapted_weights");
  node->adapted_gate = size_attribute(info, "adapted_gate");
  size_t activation = size_attribute(info, "activation");
  linear->activation = (Activation)activation;
  return activation < ACTIVATION_COUNT &&
         set_format(linear, size_attribute(info, "format"), size_attribute(info, "bits"),
                    size_attribute(info, "block_size"));
}

bool read_matrix(const Linear *linear, const Input *own, Matrix *matrix) {
  size_t columns = linear->columns, scale_bytes = columns * groups_of(linear) * sizeof(float);
  if (is_tiled(linear->format)) {
    *matrix = (Matrix){.levels = own[LEVELS].data, .bias = own[BIAS].data};
    return has_bytes(own[LEVELS], matrix_bytes_of(linear)) &&
           may_have_bytes(own[BIAS], columns * sizeof(float));
  }
  bool is_float = linear->format == FLOAT_32;
  Input levels = own[is_float ? SCALES : LEVELS];
  *matrix = (Matrix){levels.data, own[SCALES].data, own[ZERO_POINTS].data,
                     own[FLOAT_ZERO_POINTS].data, own[BIAS].data};
  return has_bytes(levels, matrix_bytes_of(linear)) &&
         (is_float || has_bytes(own[SCALES], scale_bytes)) &&
         may_have_bytes(own[ZERO_POINTS], columns * zero_point_bytes_of(linear)) &&
         may_have_bytes(own[FLOAT_ZERO_POINTS], scale_bytes) &&
         may_have_bytes(own[BIAS], columns * sizeof(float));
}

static OrtStatus *run_linear_node(const Node *node, Run *run) {
  Linear linear = node->linear;
  const Input *inputs = run->inputs;
  REQUIRE(run->width == linear.depth, "The input's last size is not the matrix's depth.");
  linear.rows = inputs[X].bytes / sizeof(float) / linear.depth;
  linear.input = inputs[X].data;
  linear.norm_weight = inputs[NORM_WEIGHT].data;
  linear.residual = inputs[RESIDUAL].data;
  bool is_gated = inputs[GATE + LEVELS].data || inputs[GATE + SCALES].data;
  REQUIRE(read_matrix(&linear, inputs + WEIGHTS, &linear.weights) &&
              (!is_gated || read_matrix(&linear, inputs + GATE, &linear.gate)) &&
              may_have_bytes(inputs[NORM_WEIGHT], linear.depth * sizeof(float)),
          "A weight does not have the size that the node's attributes call for.");
  TRY(make_output(run, linear.columns, &linear.output));
  REQUIRE(may_have_bytes(inputs[RESIDUAL], linear.rows * linear.columns * sizeof(float)),
          "The residual does not have the output's size.");
  if (inputs[UPDATE_TABLE].bytes > 0)
    return run_with_updates(node, run, &linear, inputs[UPDATE_POOL], inputs[UPDATE_TABLE]);
  REQUIRE(run_linear(chosen_set, &run->threads, &linear),
          "Failed to allocate memory for the activations.");
  return NULL;
}

// Lookup. Its attributes are a Linear's, and it returns some of that matrix's columns.

enum { IDS, TILES };

static OrtStatus *run_lookup_node(const Node *node, Run *run) {
  const Linear *table = &node->linear;
  const int64_t *ids = run->inputs[IDS].data;
  REQUIRE(is_tiled(table->format) && has_bytes(run->inputs[TILES], matrix_bytes_of(table)),
          "The table does not have the size that the node's attributes call for.");
  REQUIRE(run->rank++ < MOST_RANK, "The ids have too many axes.");
  float *output;
  TRY(make_output(run, table->depth, &output));
  for (size_t at = 0; at < run->inputs[IDS].bytes / sizeof *ids; at++) {
    REQUIRE((uint64_t)ids[at] < table->columns, "An id is outside the table.");
    read_tiled_row(run->inputs[TILES].data, table->format, (size_t)ids[at], table->depth,
                   output + at * table->depth);
  }
  return NULL;
}

// RmsNorm and Round

static bool read_norm(const OrtKernelInfo *info, Node *node) {
  node->linear.epsilon = float_attribute(info, "epsilon");
  return true;
}

static OrtStatus *run_norm_node(const Node *node, Run *run) {
  Linear linear = node->linear;
  linear.input = run->inputs[X].data;
  linear.norm_weight = run->inputs[NORM_WEIGHT].data;
  linear.depth = run->inputs[NORM_WEIGHT].bytes / sizeof(float);
  REQUIRE(linear.depth > 0 && run->width == linear.depth,
          "The norm's weight does not fit its input.");
  linear.rows = run->inputs[X].bytes / sizeof(float) / linear.depth;
  TRY(make_output(run, run->width, &linear.output));
  run_norm(chosen_set, &run->threads, &linear);
  return NULL;
}

static OrtStatus *run_round_node(const Node *node, Run *run) {
  (void)node;
  float *output;
  TRY(make_output(run, run->width, &output));
  chosen_set->round(run->inputs[X].data, run->inputs[X].bytes / sizeof(float), output);
  return NULL;
}

// Attention. It writes into its input CACHE, which is the worker's own buffer.

/** Without KEYS and VALUES, the first input has all three side by side. */
enum { QUERIES, KEYS, VALUES, CACHE, TABLE, COSINES, SINES, SINKS, SEES_AHEAD };

static bool read_attention(const OrtKernelInfo *info, Node *node) {
  Attention *attention = &node->attention;
  attention->query_heads = size_attribute(info, "query_heads");
  attention->key_heads = size_attribute(info, "key_heads");
  attention->head_size = size_attribute(info, "head_size");
  attention->is_interleaved = size_attribute(info, "is_interleaved") != 0;
  attention->window = size_attribute(info, "window");
  attention->scale = float_attribute(info, "scale");
  attention->cap = float_attribute(info, "cap");
  return is_within(attention->query_heads, 1, MOST_HEADS) &&
         is_within(attention->key_heads, 1, MOST_HEADS) &&
         attention->query_heads % attention->key_heads == 0 &&
         is_within(attention->head_size, 1, MOST_HEAD_SIZE) && attention->window != SIZE_MAX;
}

static OrtStatus *read_shape(const OrtKernelContext *context, size_t index,
                             int64_t shape[MOST_RANK], size_t *rank) {
  const OrtValue *value;
  OrtTensorTypeAndShapeInfo *info;
  TRY(api->KernelContext_GetInput(context, index, &value));
  TRY(api->GetTensorTypeAndShape(value, &info));
  OrtStatus *status = api->GetDimensionsCount(info, rank);
  if (!status && *rank <= MOST_RANK) status = api->GetDimensions(info, shape, *rank);
  api->ReleaseTensorTypeAndShapeInfo(info);
  TRY(status);
  REQUIRE(is_within(*rank, 1, MOST_RANK), "An input has no axes, or too many.");
  return NULL;
}

/** The two sizes of an input that must be a matrix, and not empty. */
static OrtStatus *read_sizes(const Run *run, size_t index, size_t *rows, size_t *columns) {
  int64_t shape[MOST_RANK];
  size_t rank;
  REQUIRE(run->inputs[index].bytes > 0, "A table is missing or empty.");
  TRY(read_shape(run->context, index, shape, &rank));
  REQUIRE(rank == 2, "A table does not have two axes.");
  *rows = (size_t)shape[0];
  *columns = (size_t)shape[1];
  return NULL;
}

static OrtStatus *check_table(const Attention *attention, size_t tokens, size_t pages,
                              size_t positions) {
  REQUIRE(attention->table_width > TABLE_PAGES, "The page table has no pages.");
  for (size_t sequence = 0; sequence < attention->sequences; sequence++) {
    const int32_t *row = attention->table + sequence * attention->table_width;
    size_t position = (size_t)row[TABLE_POSITION], length = (size_t)row[TABLE_LENGTH];
    REQUIRE(position < MOST_SIZE && is_within(length, 1, tokens),
            "The page table has other tokens than the input.");
    REQUIRE(!attention->source_length || position == 0, "A source does not start at position 0.");
    tokens -= length;
    REQUIRE(position + length <= positions, "The text is longer than the rotary tables.");
    size_t end = divide_up(seen_end(attention, row, position + length - 1), PAGE_TOKENS);
    REQUIRE(TABLE_PAGES + end <= attention->table_width, "The page table has too few pages.");
    for (size_t at = window_start(attention, position) / PAGE_TOKENS; at < end; at++)
      REQUIRE((size_t)row[TABLE_PAGES + at] < pages, "The page table names a missing page.");
  }
  REQUIRE(tokens == 0, "The page table has other tokens than the input.");
  return NULL;
}

/** Takes the table and the cache, checks them against each other, and attends. */
static OrtStatus *attend_in_pages(Attention *attention, Run *run, size_t tokens, size_t positions) {
  const Input *inputs = run->inputs;
  TRY(read_sizes(run, TABLE, &attention->sequences, &attention->table_width));
  attention->table = inputs[TABLE].data;
  attention->cache = inputs[CACHE].data;
  size_t page_halves = attention->key_heads * 2 * PAGE_TOKENS * padded_size_of(attention);
  size_t pages = inputs[CACHE].bytes / sizeof(_Float16) / page_halves;
  TRY(check_table(attention, tokens, pages, positions));
  TRY(make_output(run, attention->query_heads * attention->head_size, &attention->output));
  run_attention(chosen_set, &run->threads, attention);
  return NULL;
}

static OrtStatus *run_attention_node(const Node *node, Run *run) {
  Attention attention = node->attention;
  const Input *inputs = run->inputs;
  size_t query_width = attention.query_heads * attention.head_size;
  size_t key_width = attention.key_heads * attention.head_size;
  bool is_packed = !inputs[KEYS].data;
  attention.query_stride = query_width + (is_packed ? 2 * key_width : 0);
  attention.key_stride = is_packed ? attention.query_stride : key_width;
  size_t tokens = inputs[QUERIES].bytes / sizeof(float) / attention.query_stride;
  size_t key_bytes = tokens * key_width * sizeof(float);
  REQUIRE(run->width == attention.query_stride && is_within(tokens, 1, MOST_SIZE) &&
              (is_packed ||
               (has_bytes(inputs[KEYS], key_bytes) && has_bytes(inputs[VALUES], key_bytes))) &&
              may_have_bytes(inputs[SINKS], attention.query_heads * sizeof(float)),
          "The queries, keys, values or sinks do not fit the attention's heads.");
  attention.queries = inputs[QUERIES].data;
  attention.keys = is_packed ? attention.queries + query_width : inputs[KEYS].data;
  attention.values = is_packed ? attention.keys + key_width : inputs[VALUES].data;
  attention.sinks = inputs[SINKS].data;
  REQUIRE(may_have_bytes(inputs[SEES_AHEAD], sizeof(int32_t)), "A flag is not one number.");
  attention.sees_ahead = inputs[SEES_AHEAD].data && *(const int32_t *)inputs[SEES_AHEAD].data;

  size_t positions = MOST_SIZE;
  if (inputs[COSINES].data) {
    TRY(read_sizes(run, COSINES, &positions, &attention.pairs));
    REQUIRE(has_bytes(inputs[SINES], inputs[COSINES].bytes) &&
                2 * attention.pairs <= attention.head_size,
            "The rotary tables do not fit each other, or the heads.");
    attention.cosines = inputs[COSINES].data;
    attention.sines = inputs[SINES].data;
  }

  return attend_in_pages(&attention, run, tokens, positions);
}

// CrossAttention. It has Attention's first five inputs, and its KEYS and VALUES are usually empty.

static bool read_cross_attention(const OrtKernelInfo *info, Node *node) {
  Attention *attention = &node->attention;
  attention->source_length = size_attribute(info, "source_length");
  return read_attention(info, node) && is_within(attention->source_length, 1, MOST_SIZE) &&
         attention->window == 0;
}

static OrtStatus *run_cross_attention_node(const Node *node, Run *run) {
  Attention attention = node->attention;
  const Input *inputs = run->inputs;
  attention.query_stride = attention.query_heads * attention.head_size;
  attention.key_stride = attention.key_heads * attention.head_size;
  size_t tokens = inputs[QUERIES].bytes / sizeof(float) / attention.query_stride;
  size_t source_bytes = attention.source_length * attention.key_stride * sizeof(float);
  REQUIRE(run->width == attention.query_stride && is_within(tokens, 1, MOST_SIZE),
          "The queries do not fit the attention's heads.");
  attention.queries = inputs[QUERIES].data;
  if (inputs[KEYS].bytes > 0) {
    size_t sequences, width;
    TRY(read_sizes(run, TABLE, &sequences, &width));
    REQUIRE(sequences == 1 && has_bytes(inputs[KEYS], source_bytes) &&
                has_bytes(inputs[VALUES], source_bytes),
            "The keys and values are not those of one source.");
    attention.keys = inputs[KEYS].data;
    attention.values = inputs[VALUES].data;
  }
  return attend_in_pages(&attention, run, tokens, MOST_SIZE);
}

// Convolution and DeltaRule. Each writes into its input STATES, which is the worker's own buffer.

enum { STATES = 1, TRANSITIONS };
enum { TAP_WEIGHTS = TRANSITIONS + 1, TAP_BIAS };
/** The delta rule's first input is the values. */
enum { RULE_QUERIES = TRANSITIONS + 1, RULE_KEYS, DECAYS, BETAS };

static OrtStatus *read_recurrence(const Run *run, size_t tokens, size_t state_floats,
                                  Recurrence *recurrence) {
  const Input *inputs = run->inputs;
  *recurrence = (Recurrence){inputs[TRANSITIONS].data,
                             inputs[TRANSITIONS].bytes / sizeof(Transition), inputs[STATES].data};
  size_t states = inputs[STATES].bytes / sizeof(float) / state_floats;
  for (size_t sequence = 0; sequence < recurrence->sequences; sequence++) {
    Transition own = recurrence->table[sequence];
    REQUIRE(is_within((size_t)own.tokens, 1, tokens),
            "The transitions have other tokens than the input.");
    REQUIRE((size_t)own.from < states && (size_t)own.to < states,
            "A transition names a missing state.");
    tokens -= (size_t)own.tokens;
  }
  REQUIRE(tokens == 0, "The transitions have other tokens than the input.");
  return NULL;
}

static bool read_convolution(const OrtKernelInfo *info, Node *node) {
  node->convolution.taps = size_attribute(info, "taps");
  node->convolution.has_silu = size_attribute(info, "has_silu") != 0;
  return is_within(node->convolution.taps, 2, MOST_TAPS);
}

static OrtStatus *run_convolution_node(const Node *node, Run *run) {
  Convolution convolution = node->convolution;
  const Input *inputs = run->inputs;
  size_t row_bytes = run->width * sizeof(float);
  REQUIRE(is_within(run->width, 1, MOST_SIZE) &&
              has_bytes(inputs[TAP_WEIGHTS], convolution.taps * row_bytes) &&
              may_have_bytes(inputs[TAP_BIAS], row_bytes),
          "The convolution's weights do not fit its input.");
  convolution.channels = run->width;
  convolution.input = inputs[X].data;
  convolution.weights = inputs[TAP_WEIGHTS].data;
  convolution.bias = inputs[TAP_BIAS].data;
  TRY(read_recurrence(run, inputs[X].bytes / row_bytes, convolution_floats(&convolution),
                      &convolution.recurrence));
  TRY(make_output(run, run->width, &convolution.output));
  run_convolution(chosen_set, &run->threads, &convolution);
  return NULL;
}

static bool read_delta_rule(const OrtKernelInfo *info, Node *node) {
  DeltaRule *rule = &node->rule;
  rule->heads = size_attribute(info, "heads");
  rule->key_size = size_attribute(info, "key_size");
  rule->value_size = size_attribute(info, "value_size");
  rule->scale = float_attribute(info, "scale");
  return is_within(rule->heads, 1, MOST_HEADS) && is_within(rule->key_size, 1, MOST_HEAD_SIZE) &&
         is_within(rule->value_size, 1, MOST_HEAD_SIZE);
}

/** How many heads an input has, if one takes `head_bytes` over all tokens. 0 unless that divides
 * `heads`. */
static size_t heads_in(Input input, size_t head_bytes, size_t heads) {
  size_t count = input.bytes / head_bytes;
  return count > 0 && count * head_bytes == input.bytes && heads % count == 0 ? count : 0;
}

static OrtStatus *run_delta_rule_node(const Node *node, Run *run) {
  DeltaRule rule = node->rule;
  const Input *inputs = run->inputs;
  size_t width = rule.heads * rule.value_size, tokens = inputs[X].bytes / sizeof(float) / width;
  REQUIRE(run->width == width && is_within(tokens, 1, MOST_SIZE),
          "The values do not fit the delta rule's heads.");
  size_t column_bytes = tokens * sizeof(float), head_bytes = rule.key_size * column_bytes;
  rule.query_heads = heads_in(inputs[RULE_QUERIES], head_bytes, rule.heads);
  rule.key_heads = heads_in(inputs[RULE_KEYS], head_bytes, rule.heads);
  rule.fades_each_key = has_bytes(inputs[DECAYS], rule.heads * head_bytes);
  rule.shares_beta = has_bytes(inputs[BETAS], column_bytes);
  REQUIRE(rule.query_heads > 0 && rule.key_heads > 0 &&
              (rule.fades_each_key || has_bytes(inputs[DECAYS], rule.heads * column_bytes)) &&
              (rule.shares_beta || has_bytes(inputs[BETAS], rule.heads * column_bytes)),
          "The queries, keys, decays or betas do not fit the delta rule's heads.");
  rule.values = inputs[X].data;
  rule.queries = inputs[RULE_QUERIES].data;
  rule.keys = inputs[RULE_KEYS].data;
  rule.decays = inputs[DECAYS].data;
  rule.betas = inputs[BETAS].data;
  TRY(read_recurrence(run, tokens, delta_rule_floats(&rule), &rule.recurrence));
  TRY(make_output(run, width, &rule.output));
  run_delta_rule(chosen_set, &run->threads, &rule);
  return NULL;
}

// What the runtime calls

static void run_threads(const Threads *threads, size_t count, void (*work)(void *, size_t),
                        void *data) {
  OrtStatus *status = api->KernelContext_ParallelFor(threads->context, work, count, 0, data);
  // One call alone does all that is left.
  if (status) work(data, 0);
  api->ReleaseStatus(status);
}

static OrtStatus *compute(void *kernel, OrtKernelContext *context) {
  const Node *node = kernel;
  Run run = {.context = context, .threads = {thread_count, run_threads, context}};
  size_t count;
  TRY(api->KernelContext_GetInputCount(context, &count));
  for (size_t index = 0; index < least(count, MOST_INPUTS); index++) {
    static float nothing;
    const OrtValue *value = NULL;
    Input *input = &run.inputs[index];
    TRY(api->KernelContext_GetInput(context, index, &value));
    if (!value) continue;
    TRY(api->GetTensorSizeInBytes(value, &input->bytes));
    TRY(api->GetTensorData(value, (const void **)&input->data));
    if (input->bytes == 0) input->data = &nothing;
  }
  REQUIRE(run.inputs[0].data, "The node has no input.");
  TRY(read_shape(context, 0, run.shape, &run.rank));
  run.width = (size_t)run.shape[run.rank - 1];
  return node->operator->run(node, &run);
}

static OrtStatus *create(const OrtCustomOp *callbacks, const OrtApi *given,
                         const OrtKernelInfo *info, void **kernel) {
  (void)given;
  Node *node = calloc(1, sizeof *node);
  REQUIRE(node, "Failed to allocate memory for a node.");
  node->operator = (const Operator *)callbacks;
  bool is_valid = !node->operator->read_attributes || node->operator->read_attributes(info, node);
  if (!is_valid) free(node);
  REQUIRE(is_valid, "The node's attributes are out of range.");
  *kernel = node;
  return NULL;
}

#pragma clang diagnostic ignored "-Wunused-parameter"

static const char *name_of(const OrtCustomOp *op) {
  return ((const Operator *)op)->name;
}
static const char *provider(const OrtCustomOp *op) {
  return "CPUExecutionProvider";
}
static size_t input_count(const OrtCustomOp *op) {
  return strlen(((const Operator *)op)->inputs);
}
static size_t output_count(const OrtCustomOp *op) {
  return 1;
}
static OrtMemType memory_type(const OrtCustomOp *op, size_t index) {
  return OrtMemTypeDefault;
}

static ONNXTensorElementDataType input_type(const OrtCustomOp *op, size_t index) {
  char letter = ((const Operator *)op)->inputs[index];
  return letter == 'u'   ? ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8
         : letter == 'i' ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32
         : letter == 'l' ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64
         : letter == 'h' ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16
                         : ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

static ONNXTensorElementDataType output_type(const OrtCustomOp *op, size_t index) {
  return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}

static OrtCustomOpInputOutputCharacteristic characteristic(const OrtCustomOp *op, size_t index) {
  return index == 0 ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
}

#define CALLBACKS \
  {.version = 16, \
   .GetName = name_of, \
   .GetExecutionProviderType = provider, \
   .GetInputType = input_type, \
   .GetInputTypeCount = input_count, \
   .GetOutputType = output_type, \
   .GetOutputTypeCount = output_count, \
   .GetInputCharacteristic = characteristic, \
   .GetOutputCharacteristic = characteristic, \
   .GetInputMemoryType = memory_type, \
   .CreateKernelV2 = create, \
   .KernelComputeV2 = compute, \
   .KernelDestroy = free}

static const Operator OPERATORS[] = {
    {CALLBACKS, "Linear", "fffufuffufuffui", read_linear, run_linear_node},
    {CALLBACKS, "Lookup", "lu", read_linear, run_lookup_node},
    {CALLBACKS, "Experts", "fffffufuffufuffufuff", read_experts, run_experts_node},
    {CALLBACKS, "RmsNorm", "ff", read_norm, run_norm_node},
    {CALLBACKS, "Round", "f", NULL, run_round_node},
    {CALLBACKS, "Attention", "fffhifffi", read_attention, run_attention_node},
    {CALLBACKS, "CrossAttention", "fffhi", read_cross_attention, run_cross_attention_node},
    {CALLBACKS, "Convolution", "ffiff", read_convolution, run_convolution_node},
    {CALLBACKS, "DeltaRule", "ffiffff", read_delta_rule, run_delta_rule_node},
};

/** Adds the operators to a session's options. The set and the threads hold for the whole process.
 */
EXPORT OrtStatus *stagecoach_add_operators(const OrtApi *runtime, OrtSessionOptions *options,
                                           const char *set_name, size_t threads) {
  static OrtCustomOpDomain *domain;
  api = runtime;
  const InstructionSet *set = stagecoach_find_set(set_name);
  REQUIRE(set, "This processor lacks the instruction set.");
  chosen_set = set;
  thread_count = threads;
  if (!domain) {
    TRY(api->CreateCustomOpDomain("stagecoach", &domain));
    for (size_t index = 0; index < sizeof OPERATORS / sizeof *OPERATORS; index++)
      TRY(api->CustomOpDomain_Add(domain, &OPERATORS[index].callbacks));
  }
  return api->AddCustomOpDomain(options, domain);
}
