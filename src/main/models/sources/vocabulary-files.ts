// Older models have no tokenizer.json, only a vocabulary. This makes the tokenizer.json that transformers
// would. Settings such as `do_lower_case` stay in tokenizer_config.json, which is applied when it loads.
import { z } from 'zod';
import { parseOrThrow, StagecoachError } from '../../../shared/errors.ts';
import { readText } from '../../home/text-files.ts';
import type { ModelFiles } from './model-files.ts';

const BERT_TOKENS = { unk: '[UNK]', sep: '[SEP]', pad: '[PAD]', cls: '[CLS]', mask: '[MASK]' };
const ROBERTA_TOKENS = { unk: '<unk>', sep: '</s>', pad: '<pad>', cls: '<s>', mask: '<mask>' };
const BERT = { isBpe: false, hasTypes: true, tokens: BERT_TOKENS };

/** By the tokenizer's class, or else the model's type. Any other class may split texts otherwise. */
const KINDS = new Map(
  Object.entries({
    bert: BERT,
    distilbert: BERT,
    electra: BERT,
    mobilebert: BERT,
    mpnet: { isBpe: false, hasTypes: false, tokens: { ...ROBERTA_TOKENS, unk: '[UNK]' } },
    roberta: { isBpe: true, hasTypes: false, tokens: ROBERTA_TOKENS },
  }),
);

const settingsSchema = z.looseObject({}).catch({});
const tokenSchema = z.union([
  z.string(),
  z.object({ content: z.string() }).transform(({ content }) => content),
]);
type Vocabulary = Record<string, number>;

/** Undefined if the files near `file` hold no vocabulary of a kind that we know. */
export async function tokenizerOfVocabulary(
  files: ModelFiles,
  file: string,
): Promise<object | undefined> {
  const [words, pieces, merges] = ['vocab.txt', 'vocab.json', 'merges.txt'].map((name) =>
    files.near(file, name),
  );
  if (!words && !(pieces && merges)) return undefined;
  const read = async (name: string): Promise<Record<string, unknown>> =>
    settingsSchema.parse(await files.jsonNear(file, name));
  const config = await read('config.json');
  const settings = {
    ...(await read('tokenizer_config.json')),
    ...(await read('special_tokens_map.json')),
  };
  const named = z
    .string()
    .catch('')
    .parse(settings.tokenizer_class ?? config.tokenizer_class ?? config.model_type);
  const kind = KINDS.get(named.replace(/Tokenizer(Fast)?$/, '').toLowerCase());
  const source = kind?.isBpe ? merges && pieces : words;
  if (!kind || !source) return undefined;

  const vocab = await (kind.isBpe ? readPieces(files, source) : readWords(files, source));
  const textOf = (role: keyof typeof BERT_TOKENS): string =>
    tokenSchema.safeParse(settings[`${role}_token`]).data ?? kind.tokens[role];
  const [cls, sep] = [textOf('cls'), textOf('sep')].map((token): [string, number] => {
    const id = vocab[token];
    if (typeof id === 'number') return [token, id];
    const message = `"${source}" lacks the token ${token}.`;
    throw new StagecoachError(
      'file_damaged',
      message,
      'Use the file that was published with the model.',
    );
  });
  const special = (['pad', 'unk', 'cls', 'sep', 'mask'] as const).map(textOf);
  // RoBERTa's mask stands for a word together with the space before it.
  const takesSpace = (token: string): boolean => !kind.hasTypes && token === textOf('mask');
  return {
    version: '1.0',
    added_tokens: special.flatMap((content) =>
      content in vocab
        ? { id: vocab[content], content, special: true, lstrip: takesSpace(content) }
        : [],
    ),
    post_processor: kind.hasTypes
      ? { type: 'BertProcessing', sep, cls }
      : {
          type: 'RobertaProcessing',
          sep,
          cls,
          trim_offsets: true,
          add_prefix_space: settings.add_prefix_space === true,
        },
    ...(kind.isBpe && merges
      ? bytePairs(vocab, await linesOf(files, merges))
      : wordPieces(vocab, textOf('unk'))),
  };
}

async function linesOf(files: ModelFiles, name: string): Promise<string[]> {
  return readText(await files.open(name))
    .replace(/\r?\n$/, '')
    .split(/\r?\n/);
}

/** A word's id is the number of its line. */
async function readWords(files: ModelFiles, name: string): Promise<Vocabulary> {
  return Object.fromEntries((await linesOf(files, name)).map((word, id) => [word, id]));
}

async function readPieces(files: ModelFiles, name: string): Promise<Vocabulary> {
  return parseOrThrow(z.record(z.string(), z.int().nonnegative()), await files.json(name), {
    code: 'config_unreadable',
    subject: name,
    remedy: 'Use the file that was published with the model.',
  });
}

function wordPieces(vocab: Vocabulary, unknown: string): object {
  return {
    normalizer: {
      type: 'BertNormalizer',
      clean_text: true,
      handle_chinese_chars: true,
      strip_accents: null,
      lowercase: true,
    },
    pre_tokenizer: { type: 'BertPreTokenizer' },
    decoder: { type: 'WordPiece', prefix: '##', cleanup: true },
    model: {
      type: 'WordPiece',
      unk_token: unknown,
      continuing_subword_prefix: '##',
      max_input_chars_per_word: 100,
      vocab,
    },
  };
}

function bytePairs(vocab: Vocabulary, lines: readonly string[]): object {
  const bytes = { type: 'ByteLevel', add_prefix_space: false, trim_offsets: true };
  const merges = lines.filter((line) => line !== '' && !line.startsWith('#version'));
  return { pre_tokenizer: bytes, decoder: bytes, model: { type: 'BPE', vocab, merges } };
}
