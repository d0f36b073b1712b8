// Tiny checkpoints of the families without state, with seeded random weights. The tensors are named here
// by hand. scripts/record-stateless.py records transformers' outputs for them in fixtures/stateless.json.
import { tensorOf } from '../../src/shared/tensor-values.ts';
import type { Tensor } from '../../src/shared/tensor.ts';
import { safetensors, seededRandom, type Weights } from './tiny-checkpoint.ts';
import { Drawing } from './tiny-family.ts';

const [HIDDEN, MLP, TOKENS, LABELS] = [32, 64, 50, 3];
const id2label = { 0: 'cat', 1: 'dog', 2: 'fish' };
const TRANSFORMER = {
  hidden_size: HIDDEN,
  intermediate_size: MLP,
  num_hidden_layers: 2,
  num_attention_heads: 4,
};
const TEXT = { vocab_size: TOKENS, max_position_embeddings: 160, id2label };

function layerNorm(drawing: Drawing, name: string, [weight, bias] = ['weight', 'bias']) {
  drawing.values(`${name}.${weight}`, [HIDDEN], 1, 0.3);
  drawing.values(`${name}.${bias}`, [HIDDEN], 0, 0.3);
}

function integers(shape: number[]): Weights[string] {
  const bytes = new Uint8Array(8 * shape.reduce((a, b) => a * b, 1));
  return { shape, values: new Float32Array(), raw: { dtype: 'I64', bytes } };
}

/** Query, key, value, their output, up, down, and the two norms. */
const BERT_LAYER = `attention.self.query attention.self.key attention.self.value attention.output.dense
  intermediate.dense output.dense attention.output.LayerNorm output.LayerNorm`;
const LAYERS = {
  distilbert: `attention.q_lin attention.k_lin attention.v_lin attention.out_lin
    ffn.lin1 ffn.lin2 sa_layer_norm output_layer_norm`,
  mpnet: `attention.attn.q attention.attn.k attention.attn.v attention.attn.o
    intermediate.dense output.dense attention.LayerNorm output.LayerNorm`,
  vit: `attention.attention.query attention.attention.key attention.attention.value attention.output.dense
    intermediate.dense output.dense layernorm_before layernorm_after`,
};

function drawLayers(drawing: Drawing, type: string, stem: string, normParts?: string[]) {
  const [q, k, v, o, up, down, ...norms] = (LAYERS[type] ?? BERT_LAYER).split(/\s+/);
  for (const layer of [`${stem}.0`, `${stem}.1`]) {
    for (const name of [q, k, v, o]) drawing.linear(`${layer}.${name}`, HIDDEN, HIDDEN, true);
    drawing.linear(`${layer}.${up}`, MLP, HIDDEN, true);
    drawing.linear(`${layer}.${down}`, HIDDEN, MLP, true);
    for (const name of norms) layerNorm(drawing, `${layer}.${name}`, normParts);
  }
}

/** `heads` gives the rows of each further projection. */
function text(
  type: string,
  architecture: string,
  { prefix = '', heads = {} as object, settings = {} as object, isOld = false, dtype = 'F32' } = {},
) {
  const drawing = new Drawing();
  const normParts = isOld ? ['gamma', 'beta'] : undefined;
  const table = (name: string, rows: number, columns = HIDDEN) =>
    drawing.values(`${prefix}${name}.weight`, [rows, columns], 0, 1);
  table('embeddings.word_embeddings', TOKENS);
  table('embeddings.position_embeddings', TEXT.max_position_embeddings);
  if (!(type in LAYERS)) table('embeddings.token_type_embeddings', 2);
  if (type === 'mpnet') table('encoder.relative_attention_bias', 32, 4);
  if (isOld) drawing.weights[`${prefix}embeddings.position_ids`] = integers([1, 160]);
  layerNorm(drawing, `${prefix}embeddings.LayerNorm`, normParts);
  const stem = type === 'distilbert' ? 'transformer.layer' : 'encoder.layer';
  drawLayers(drawing, type, prefix + stem, normParts);
  for (const [name, rows] of Object.entries(heads)) drawing.linear(name, rows, HIDDEN, true);

  const sizes =
    type === 'distilbert' ? { dim: HIDDEN, hidden_dim: MLP, n_layers: 2, n_heads: 4 } : TRANSFORMER;
  const config = {
    model_type: type,
    architectures: [architecture],
    ...TEXT,
    ...sizes,
    ...settings,
  };
  // The first text is longer than MPNet tells distances apart, and the second is padded.
  const random = seededRandom(3);
  const rows = (value: (position: number) => number, padding: number) =>
    [150, 7].flatMap((length) =>
      Array.from({ length: 150 }, (_, index) => (index < length ? value(index) : padding)),
    );
  const values = {
    input_ids: rows(() => Math.floor(TOKENS * random()), 1),
    attention_mask: rows(() => 1, 0),
    ...(type === 'bert' && { token_type_ids: rows((index) => Number(index > 3), 0) }),
  };
  return { config, weights: drawing.weights, dtype, inputs: { shape: [2, 150], values } };
}

function pictures(height: number, width: number) {
  const random = seededRandom(3);
  const pixel_values = Array.from({ length: 2 * 3 * height * width }, () => 2 * random() - 1);
  return { shape: [2, 3, height, width], values: { pixel_values } };
}

function vit(architecture: string, prefix: string, heads: object) {
  const drawing = new Drawing();
  drawing.values(`${prefix}embeddings.cls_token`, [1, 1, HIDDEN], 0, 1);
  drawing.values(`${prefix}embeddings.position_embeddings`, [1, 7, HIDDEN], 0, 1);
  const projection = `${prefix}embeddings.patch_embeddings.projection`;
  drawing.values(`${projection}.weight`, [HIDDEN, 3, 4, 4], 0, 0.3);
  drawing.values(`${projection}.bias`, [HIDDEN], 0, 0.3);
  drawLayers(drawing, 'vit', `${prefix}encoder.layer`);
  layerNorm(drawing, `${prefix}layernorm`);
  for (const [name, rows] of Object.entries(heads)) drawing.linear(name, rows, HIDDEN, true);
  const sizes = { ...TRANSFORMER, image_size: [8, 12], patch_size: 4 };
  const config = { model_type: 'vit', architectures: [architecture], id2label, ...sizes };
  return { config, weights: drawing.weights, dtype: 'F32', inputs: pictures(8, 12) };
}

function resnet(architecture: string, prefix: string, settings) {
  const drawing = new Drawing();
  const unit = (name: string, from: number, to: number, side: number) => {
    const spread = 2 / Math.sqrt(from * side * side);
    drawing.values(`${prefix}${name}.convolution.weight`, [to, from, side, side], 0, spread);
    const norm = `${prefix}${name}.normalization`;
    for (const [part, centre] of Object.entries({
      weight: 1,
      bias: 0,
      running_mean: 0,
      running_var: 1,
    }))
      drawing.values(`${norm}.${part}`, [to], centre, 0.4);
    drawing.weights[`${norm}.num_batches_tracked`] = integers([]);
  };
  unit('embedder.embedder', 3, 8, 7);
  for (const [name, from, to] of [
    ['0.layers.0', 8, 16],
    ['0.layers.1', 16, 16],
    ['1.layers.0', 16, 32],
  ] as const) {
    const block = `encoder.stages.${name}`;
    if (from !== to) unit(`${block}.shortcut`, from, to, 1);
    const units =
      settings.layer_type === 'basic'
        ? [
            [from, to, 3],
            [to, to, 3],
          ]
        : [
            [from, to / 4, 1],
            [to / 4, to / 4, 3],
            [to / 4, to, 1],
          ];
    units.forEach(([a, b, side], index) => unit(`${block}.layer.${index}`, a, b, side));
  }
  if (prefix) drawing.linear('classifier.1', LABELS, 32, true);
  const sizes = { embedding_size: 8, hidden_sizes: [16, 32], depths: [2, 1], ...settings };
  const config = { model_type: 'resnet', architectures: [architecture], id2label, ...sizes };
  return { config, weights: drawing.weights, dtype: 'F32', inputs: pictures(30, 41) };
}

const ROBERTA_HEAD = { 'classifier.dense': HIDDEN, 'classifier.out_proj': LABELS };

export const STATELESS = {
  bert: text('bert', 'BertModel', { heads: { 'pooler.dense': HIDDEN } }),
  'bert-pretraining-old-names': text('bert', 'BertForMaskedLM', {
    prefix: 'bert.',
    heads: { 'cls.predictions.transform.dense': HIDDEN, 'bert.pooler.dense': HIDDEN },
    isOld: true,
  }),
  'bert-sequence': text('bert', 'BertForSequenceClassification', {
    prefix: 'bert.',
    heads: { 'bert.pooler.dense': HIDDEN, classifier: LABELS },
    settings: { hidden_act: 'gelu_new' },
  }),
  'bert-token-float16': text('bert', 'BertForTokenClassification', {
    prefix: 'bert.',
    heads: { 'bert.pooler.dense': HIDDEN, classifier: LABELS },
    dtype: 'F16',
  }),
  'roberta-pretraining': text('roberta', 'RobertaForMaskedLM', {
    prefix: 'roberta.',
    heads: { 'lm_head.dense': HIDDEN },
  }),
  'xlm-roberta-sequence': text('xlm-roberta', 'XLMRobertaForSequenceClassification', {
    prefix: 'roberta.',
    heads: ROBERTA_HEAD,
    settings: { layer_norm_eps: 1e-3, hidden_act: 'quick_gelu' },
  }),
  'camembert-token': text('camembert', 'CamembertForTokenClassification', {
    prefix: 'roberta.',
    heads: { classifier: LABELS },
    settings: { pad_token_id: 4 },
  }),
  'distilbert-sequence': text('distilbert', 'DistilBertForSequenceClassification', {
    prefix: 'distilbert.',
    heads: { pre_classifier: HIDDEN, classifier: LABELS },
  }),
  mpnet: text('mpnet', 'MPNetModel', { heads: { 'pooler.dense': HIDDEN } }),
  'mpnet-sequence': text('mpnet', 'MPNetForSequenceClassification', {
    prefix: 'mpnet.',
    heads: ROBERTA_HEAD,
  }),
  vit: vit('ViTModel', '', { 'pooler.dense': HIDDEN }),
  'vit-classes': vit('ViTForImageClassification', 'vit.', { classifier: LABELS }),
  'resnet-basic': resnet('ResNetModel', '', {
    layer_type: 'basic',
    hidden_act: 'silu',
    downsample_in_first_stage: true,
  }),
  'resnet-classes': resnet('ResNetForImageClassification', 'resnet.', {}),
  'resnet-early-stride': resnet('ResNetForImageClassification', 'resnet.', {
    downsample_in_bottleneck: true,
  }),
};

/** The files of one of them, perhaps with other settings or tensors. */
export function statelessFiles(name: string, settings: object = {}, tensors: Weights = {}) {
  const { config, weights, dtype } = STATELESS[name];
  return {
    'config.json': { ...config, ...settings },
    'model.safetensors': safetensors({ ...weights, ...tensors }, dtype),
  };
}

export function inputsOf(name: string): Tensor[] {
  const { shape, values } = STATELESS[name].inputs;
  return Object.entries<number[]>(values).map(([port, numbers]) =>
    tensorOf(port, port === 'pixel_values' ? 'float32' : 'int64', shape, numbers),
  );
}
