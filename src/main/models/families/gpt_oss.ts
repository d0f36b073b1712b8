// gpt-oss has biased and clamped experts, attention with sinks, and a window in every other layer.
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { routedExperts, router } from '../layers/experts.ts';
import { linear } from '../layers/linear.ts';
import {
  attentionOf,
  choiceOf,
  configSchema,
  expertCount,
  family,
  layerType,
  positions,
  QUERY_KEY_VALUE,
  size,
  width,
} from './family.ts';
import { llamaDecoder } from './llama.ts';
import { ropeSchema } from './rope.ts';

const YARN = { rope_type: 'yarn', factor: 32, original_max_position_embeddings: 4096 };

/**
 * Harmony, for Ollama's files, which have no chat template. The fixed lines of its system message are
 * part of OpenAI's format, and the model was trained on them.
 */
const TEMPLATE = String.raw`
{%- macro fields(schema) %}
  {%- for name, field in schema.properties | items %}
    {{- '// ' ~ field.description ~ '\n' if field.description }}
    {{- name ~ ('' if name in (schema.required or []) else '?') ~ ': ' ~ type_of(field) ~ ',' }}
    {%- if field.default is defined %}
      {{- ' // default: ' ~ (field.default if field.enum else field.default | tojson) }}
    {%- endif %}
    {{- '\n' }}
  {%- endfor %}
{%- endmacro %}
{%- macro type_of(schema) %}
  {%- if schema.enum %}{{ schema.enum | map('tojson') | join(' | ') }}
  {%- elif schema.anyOf or schema.oneOf %}
    {%- for one in schema.anyOf or schema.oneOf %}{{ ' | ' if not loop.first }}{{ type_of(one) }}{% endfor %}
  {%- elif schema.properties %}{{ '{\n' ~ fields(schema) ~ '}' }}
  {%- elif schema.type == 'array' %}{{ type_of(schema['items'] or {}) }}[]
  {%- else %}
    {{- ([schema.type] if schema.type is string else schema.type or ['any']) | join(' | ') | replace('integer', 'number') }}
  {%- endif %}
{%- endmacro %}
{%- macro say(header, text, end='<|end|>') %}<|start|>{{ header }}<|message|>{{ text }}{{ end }}{% endmacro %}

{%- set setup %}
You are ChatGPT, a large language model trained by OpenAI.
Knowledge cutoff: 2024-06
Current date: {{ strftime_now('%Y-%m-%d') }}

Reasoning: {{ reasoning_effort | default('medium') }}

# Valid channels: analysis, commentary, final. Channel must be included for every message.
  {{- "\nCalls to these tools must go to the commentary channel: 'functions'." if tools }}
{%- endset %}
{%- set has_system = messages[0].role == 'system' %}
{%- set brief %}
  {{- '# Instructions\n\n' ~ messages[0].content ~ '\n\n' if has_system and messages[0].content }}
  {%- for tool in (tools or []) | map(attribute='function') %}
    {{- '# Tools\n\n## functions\n\nnamespace functions {\n\n' if loop.first }}
    {{- '// ' ~ tool.description ~ '\n' if tool.description }}
    {%- set takes = '_: ' ~ type_of(tool.parameters) if tool.parameters and tool.parameters.properties %}
    {{- 'type ' ~ tool.name ~ ' = (' ~ takes ~ ') => any;\n\n' }}
    {{- '} // namespace functions' if loop.last }}
  {%- endfor %}
{%- endset %}
{{- say('system', setup) }}{{ say('developer', brief) if brief }}

{#- Thoughts are dropped once the model has given its answer. #}
{%- set seen = namespace(answer=-1, tool='') %}
{%- for message in messages %}
  {%- if message.role == 'assistant' and not message.tool_calls %}{% set seen.answer = loop.index0 %}{% endif %}
{%- endfor %}
{%- for message in messages %}
  {%- if message.tool_calls %}
    {%- if loop.index0 > seen.answer %}
      {{- say('assistant<|channel|>analysis', message.thinking) if message.thinking }}
      {{- say('assistant<|channel|>commentary', message.content) if message.content }}
    {%- endif %}
    {%- set called = message.tool_calls[0].function %}
    {%- set seen.tool = 'functions.' ~ called.name %}
    {{- say('assistant to=' ~ seen.tool ~ '<|channel|>commentary json', called.arguments | tojson, '<|call|>') }}
  {%- elif message.role == 'tool' %}
    {{- say(seen.tool ~ ' to=assistant<|channel|>commentary', message.content) if seen.tool }}
  {%- elif message.role == 'assistant' %}{{ say('assistant<|channel|>final', message.content) }}
  {%- elif message.role == 'user' %}{{ say('user', message.content) }}
  {%- elif message.role == 'system' and not loop.first %}{{ say('developer', message.content) }}
  {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}`;

export const gpt_oss = family({
  modelTypes: ['gpt_oss'],
  schema: configSchema.extend({
    num_key_value_heads: width.nullable().default(8),
    max_position_embeddings: positions.default(131_072),
    rope_parameters: z.preprocess((rope) => rope ?? { ...YARN, truncate: false }, ropeSchema),
    rms_norm_eps: z.number().positive().default(1e-5),
    attention_bias: z.boolean().default(true),
    sliding_window: size.nullable().default(128),
    num_local_experts: expertCount.min(1).default(128),
    num_experts: expertCount.min(1).nullish(),
    num_experts_per_tok: size.default(4),
    swiglu_alpha: z.number().positive().default(1.702),
    swiglu_limit: z.number().positive().default(7),
  }),
  interleavesExperts: true,
  // The router and all experts read one norm, which therefore stays as it is.
  balanced: ['self_attn.v_proj'],
  gguf: {
    // The second is Ollama's, whose files don't say that their factor is YaRN's.
    architectures: ['gpt-oss', 'gptoss'],
    config(metadata, usual) {
      // They interleave the gate's rows with the others, in an MXFP4 of Ollama's own.
      if (metadata.shapeOf('blk.0.ffn_gate_up_exps.weight')) {
        throw new StagecoachError(
          'weight_format_unsupported',
          "This is one of Ollama's first files of gpt-oss, whose experts only Ollama reads.",
          'Add ggml-org/gpt-oss-20b-GGUF or ggml-org/gpt-oss-120b-GGUF instead.',
        );
      }
      const rope = ropeSchema.parse(usual.rope_parameters);
      const trained = metadata.number('rope.scaling.original_context_length');
      const isUnnamed = rope.factor && !metadata.read('rope.scaling.type', z.string());
      const yarn = { rope_type: 'yarn', original_max_position_embeddings: trained };
      return {
        sliding_window: metadata.number('attention.sliding_window'),
        rope_parameters: { ...rope, ...(isUnnamed && yarn) },
      };
    },
    tensors: () => ({
      attn_sinks: 'self_attn.sinks',
      'attn_sinks.weight': 'self_attn.sinks',
      attn_out: 'self_attn.o_proj',
      post_attention_norm: 'post_attention_layernorm',
      ffn_gate_inp: 'mlp.router',
    }),
    tokenizer: () => ({ pre: 'gpt-4o', chatTemplate: TEMPLATE }),
  },
  describe(graph, config) {
    const attention = attentionOf(graph, config, { headSize: 64, theta: 150_000 });
    const bias = config.attention_bias;
    const experts = {
      ...choiceOf(config.num_experts ?? config.num_local_experts, config.num_experts_per_tok),
      width: config.intermediate_size,
      renormalizes: true,
      activation: { alpha: config.swiglu_alpha, limit: config.swiglu_limit },
      bias: true,
    };
    return llamaDecoder(
      graph,
      config,
      { epsilon: config.rms_norm_eps },
      (x, index) => {
        const type = layerType(config, index, 'full_attention', 'sliding_attention');
        const slides = type ? type === 'sliding_attention' : index % 2 === 0;
        const projected = attention.project(x, QUERY_KEY_VALUE, { bias });
        const window = slides ? config.sliding_window : null;
        const attended = attention.attend(projected, window, 'self_attn.sinks');
        return linear(attended, 'self_attn.o_proj', x.width, { bias });
      },
      (x) => {
        const logits = router(x, 'mlp.router', experts.count, { bias: true });
        return routedExperts(x, logits, 'mlp.experts', experts);
      },
    );
  },
});
