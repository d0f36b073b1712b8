// Classifiers whose scores can be worked out by hand: each token has a row of logits in a table.
import { inlineTensor } from '../../src/main/models/nodes.ts';
import { tensorOf } from '../../src/shared/tensor-values.ts';
import { longs, nodes } from './graph-text.ts';
import { onnx } from './graphs.ts';

const WORDS = '[PAD] [UNK] [CLS] [SEP] good bad in ada love ##lace new york .'.split(' ');

const TOKENIZER = {
  normalizer: {
    type: 'BertNormalizer',
    clean_text: true,
    handle_chinese_chars: true,
    lowercase: true,
  },
  pre_tokenizer: { type: 'BertPreTokenizer' },
  post_processor: { type: 'BertProcessing', cls: ['[CLS]', 2], sep: ['[SEP]', 3] },
  decoder: { type: 'WordPiece', prefix: '##', cleanup: true },
  model: {
    type: 'WordPiece',
    unk_token: '[UNK]',
    continuing_subword_prefix: '##',
    max_input_chars_per_word: 100,
    vocab: Object.fromEntries(WORDS.map((word, id) => [word, id])),
  },
};

export const TEXT_FILES = {
  'tokenizer.json': TOKENIZER,
  'tokenizer_config.json': { model_max_length: 12, unk_token: '[UNK]' },
};

type Rows = Record<string, number[]>;

function tableOf(rows: Rows, usual: number[]) {
  const values = WORDS.flatMap((word) => rows[word] ?? usual);
  return inlineTensor(tensorOf('table', 'float32', [WORDS.length, usual.length], values));
}

const ids = ['int64', ['batch', 'tokens']] as ['int64', string[]];
const INPUTS = { input_ids: ids, attention_mask: ids, token_type_ids: ids };

/** The ways in which an export may or may not stand a batch. Each gives a lone text the same logits. */
const ENDINGS = {
  sound: 'logits = ReduceSum masked axis',
  seesPadding: 'logits = ReduceSum weighted axis',
  /** As a dynamically quantised graph, it takes a scale from the whole batch. */
  sharesScale: `own = ReduceSum masked axis
    counts = ReduceSum mask axis
    most = ReduceMax counts
    scale = Div counts most
    logits = Mul own scale`,
  takesOne: `own = ReduceSum masked axis
    logits = Reshape own one_row`,
};
export const EXPORTS = Object.keys(ENDINGS) as (keyof typeof ENDINGS)[];

/** A text's logits are the sum of its tokens' rows. Those of a pair's second text count twice. */
export function summingGraph(rows: Rows, ending: keyof typeof ENDINGS = 'sound') {
  const { length } = Object.values(rows)[0];
  const ones = Array(length).fill(1);
  const toFloat = { to: 1n };
  const flat = { keepdims: 0n };
  return onnx(
    INPUTS,
    { logits: ['float32', ['batch', length]] },
    nodes(
      `rows = Gather table input_ids
      factors = Add token_type_ids one
      floats = Cast factors
      column = Unsqueeze floats last
      weighted = Mul rows column
      mask_floats = Cast attention_mask
      mask = Unsqueeze mask_floats last
      masked = Mul weighted mask
      ${ENDINGS[ending]}`,
      {
        ...{ floats: toFloat, mask_floats: toFloat, own: flat, counts: flat },
        ...(ENDINGS[ending].startsWith('logits') && { logits: flat }),
      },
    ),
    [
      tableOf({ '[PAD]': ones, '.': ones, ...rows }, Array(length).fill(0)),
      ...[longs('one', 1), longs('last', [2]), longs('axis', [1]), longs('one_row', [1, length])],
    ],
  );
}

const withConfig = (graph: Uint8Array, kind: string, labels: string[], config: object) => ({
  ...TEXT_FILES,
  'model.onnx': graph,
  'config.json': { architectures: [`BertFor${kind}`], id2label: { ...labels }, ...config },
});

export const MOODS = { good: [0, 1], bad: [1, 0] };

export const moodModel = (config = {}, ending?: keyof typeof ENDINGS) =>
  withConfig(summingGraph(MOODS, ending), 'SequenceClassification', ['sad', 'glad'], config);

export const rankingModel = (config = {}) =>
  withConfig(summingGraph({ good: [1], bad: [-1] }), 'SequenceClassification', ['LABEL_0'], config);

/** "##lace" is surer of its label than "love" is, and has another. */
export const ENTITY_ROWS = {
  ada: [0, 3, 0, 0, 0],
  love: [0, 0, 2, 0, 0],
  '##lace': [0, 0, 1, 0, 4],
  new: [0, 0, 0, 3, 0],
  york: [0, 0, 0, 0, 2],
};

export const entityModel = () =>
  withConfig(
    onnx(
      INPUTS,
      { logits: ['float32', ['batch', 'tokens', 5]] },
      nodes('logits = Gather table input_ids'),
      [tableOf(ENTITY_ROWS, [5, 0, 0, 0, 0])],
    ),
    'TokenClassification',
    ['O', 'B-PER', 'I-PER', 'B-LOC', 'I-LOC'],
    {},
  );
