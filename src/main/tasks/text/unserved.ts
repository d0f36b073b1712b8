import { isDeepStrictEqual } from 'node:util';
import { StagecoachError } from '../../../shared/errors.ts';

/**
 * Fields of other servers that would change an answer and are not served here, each with the values
 * that ask for nothing. Null, "", [] and {} never ask for anything. A dot leads into an object.
 */
export type Unserved = Readonly<Record<string, readonly unknown[]>>;

export const UNSERVED_BY_GENERATION: Unserved = {
  // OpenAI
  audio: [],
  best_of: [1],
  modalities: [['text']],
  moderation: [],
  reasoning: [],
  suffix: [],
  verbosity: ['medium'],
  // vLLM
  allowed_token_ids: [],
  bad_words: [],
  chat_template: [],
  documents: [],
  ec_transfer_params: [],
  guided_whitespace_pattern: [],
  include_reasoning: [true],
  kv_transfer_params: [],
  length_penalty: [1],
  logits_processors: [],
  prompt_embeds: [],
  prompt_logprobs: [],
  repetition_detection: [],
  return_prompt_text: [false],
  return_token_ids: [false],
  return_tokens_as_token_ids: [false],
  'structured_outputs.disable_additional_properties': [false],
  'structured_outputs.whitespace_pattern': [],
  thinking_token_budget: [-1],
  truncate_prompt_tokens: [],
  use_beam_search: [false],
  vllm_xargs: [],
  watermarking: [false],
  // SGLang
  'response_format.at_least_one': [false],
  'structural_tag.at_least_one': [false],
  audio_data: [],
  bootstrap_host: [],
  bootstrap_port: [],
  bootstrap_room: [],
  custom_logit_processor: [],
  custom_params: [],
  image_data: [],
  input_embeds: [],
  logprob_start_len: [-1],
  return_routed_experts: [false],
  separate_reasoning: [true],
  session_params: [],
  stop_regex: [],
  video_data: [],
  // llama.cpp
  adaptive_target: [-1],
  dry_multiplier: [0],
  dynatemp_range: [0],
  grammar_lazy: [false],
  grammar_triggers: [],
  input_extra: [],
  input_prefix: [],
  input_suffix: [],
  lora: [],
  min_keep: [0, 1],
  mirostat: [0],
  n_indent: [0],
  parse_tool_calls: [true],
  post_sampling_probs: [false],
  reasoning_budget: [-1],
  reasoning_format: ['auto', 'deepseek'],
  response_fields: [],
  samplers: [],
  t_max_predict_ms: [0, -1],
  tfs_z: [1],
  thinking_budget_tokens: [-1],
  top_n_sigma: [0, -1],
  typical_p: [1],
  xtc_probability: [0],
  // TGI and transformers
  adapter_id: [],
  decoder_input_details: [false],
  guideline: [],
  inputs: [],
  no_repeat_ngram_size: [0],
  num_beams: [1],
  parameters: [],
  tool_prompt: [],
  truncate: [],
  watermark: [false],
  // An argument of OpenAI's Python client, which other clients send as it is
  extra_body: [],
};

export const UNSERVED_BY_EMBEDDINGS: Unserved = {
  // vLLM
  add_special_tokens: [true],
  embed_dtype: ['float32'],
  endianness: ['native', 'little'],
  messages: [],
  normalize: [],
  truncate_prompt_tokens: [-1],
  truncation_side: ['right'],
  use_activation: [],
  // SGLang and llama.cpp
  embd_normalize: [],
  lora: [],
  lora_path: [],
  // Text Embeddings Inference, and hosted services
  input_type: [],
  task: [],
  truncation_direction: ['right', 'Right'],
};

export function isEmpty(value: unknown): boolean {
  if (Array.isArray(value)) return value.length === 0;
  return value instanceof Object ? Object.keys(value).length === 0 : (value ?? '') === '';
}

export function unserved(field: string, how = ''): StagecoachError {
  const message = `The field "${field}" is not served${how}.`;
  return new StagecoachError('unsupported_field', message, 'Leave it out.', field);
}

/** Throws if a body asks for one of the table's fields. */
export function refuseUnserved(body: unknown, table: Unserved): void {
  for (const [field, harmless] of Object.entries(table)) {
    let value = body;
    for (const key of field.split('.'))
      value = value instanceof Object ? (value as Record<string, unknown>)[key] : undefined;
    if (isEmpty(value) || harmless.some((one) => isDeepStrictEqual(one, value))) continue;
    const others = harmless.map((one) => JSON.stringify(one)).join(' or ');
    throw unserved(field, others && `, except as ${others}`);
  }
}
