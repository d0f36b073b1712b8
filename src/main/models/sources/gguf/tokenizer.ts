// Makes transformers' files for the tokenizer, the chat template and sampling of a GGUF file's metadata.
import { z } from 'zod';
import { at } from '../../../../shared/lists.ts';
import type { GgufForm, TokenizerHints } from '../../families/gguf.ts';
import { damagedGguf, MAX_LIST_ITEMS, type GgufHeader } from './header.ts';
import { requiredValue, textOf, unsupportedValue, valueOf } from './metadata.ts';
import { PRE_TOKENIZERS } from './pre-tokenizers.ts';

const TYPES = { normal: 1, unknown: 2, control: 3, userDefined: 4, unused: 5 };
/** Finding a token's merges takes the square of its length. SentencePiece's usual limit is 16. */
export const MAX_PIECE_LENGTH = 128;
/** None of these families' tokenizers does these, and each would change the ids. */
const REWRITES = ['remove_extra_whitespaces', 'normalizer.lowercase', 'normalizer.strip_accents'];
const TEMPLATE = 'tokenizer.chat_template';

/** A file names one or two end tokens, and a chat model may have more. llama.cpp knows them by name too. */
const END_TOKENS = [
  ...['<|endoftext|>', '<|end_of_text|>', '<|im_end|>', '<|eot_id|>', '<|eom_id|>', '<|end|>'],
  ...['<|return|>', '<|call|>', '<eos>', '<end_of_turn>', '<turn|>', '<|tool_response>'],
];

interface Token {
  readonly id: number;
  readonly content: string;
  readonly type: number;
}

/** What differs between the kinds of tokenizer. */
interface Kind {
  readonly steps: { normalizer: object | null; pre_tokenizer: object | null; decoder: object };
  readonly model: object;
  readonly addsBos: boolean;
  /** Whether its merges are listed, or follow from the tokens' scores. */
  readonly listsMerges: boolean;
}

const key = (name: string): string => `tokenizer.ggml.${name}`;
const flagOf = (header: GgufHeader, name: string): boolean | undefined =>
  valueOf(header, key(name), z.boolean());

/** Checks all that is quick to check, and returns what makes the files, by their names. */
export function tokenizerOfGguf(
  header: GgufHeader,
  form: Pick<GgufForm<never>, 'tokenizer'> | undefined,
  vocabularySize: number,
): () => Record<string, object> {
  // Ollama's files may list tokens for pictures that the embedding has no rows for.
  const texts = requiredValue(header, key('tokens'), z.array(z.string())).slice(0, vocabularySize);
  const hints = form?.tokenizer?.(texts) ?? {};
  const kind = kindOf(header, hints);
  return () => {
    const tokens = tokensOf(header, texts, kind);
    const ids = new Map(tokens.map(({ content, id }) => [content, id]));
    const named = namedTokens(header, tokens, kind);
    const ends = endTokens(header, ids, named.eos, texts.length);
    const merges = kind.listsMerges ? listedMerges(header, ids) : scoredMerges(header, tokens, ids);
    const isSpecial = ({ id, type }: Token): boolean =>
      type === TYPES.control || type === TYPES.unknown || ends.includes(id);
    const added = tokens
      .filter((token) => isSpecial(token) || token.type === TYPES.userDefined)
      .map((token) => ({
        id: token.id,
        content: token.content,
        single_word: false,
        lstrip: hints.stripsLeft?.test(token.content) ?? false,
        rstrip: hints.stripsRight?.test(token.content) ?? false,
        normalized: false,
        special: isSpecial(token),
      }));
    const around = {
      before: kind.addsBos ? named.bos : undefined,
      after: flagOf(header, 'add_eos_token') ? named.eos : undefined,
    };
    const vocab = Object.fromEntries(ids);
    const template = templatesOf(header) ?? hints.chatTemplate;
    return {
      'tokenizer.json': {
        version: '1.0',
        added_tokens: added,
        ...kind.steps,
        post_processor: postProcessor(around),
        model: { type: 'BPE', unk_token: named.unk?.content, ...kind.model, vocab, merges },
      },
      'tokenizer_config.json': {
        tokenizer_class: 'PreTrainedTokenizerFast',
        ...Object.fromEntries(
          Object.entries(named).map(([name, token]) => [`${name}_token`, token?.content]),
        ),
        chat_template: template,
      },
      'generation_config.json': { eos_token_id: ends, ...samplingOf(header, template) },
    };
  };
}

function kindOf(header: GgufHeader, hints: TokenizerHints): Kind {
  const model = requiredValue(header, key('model'), z.string());
  const pre = textOf(header, key('pre'));
  const addsBos = flagOf(header, 'add_bos_token');
  const rewrite = REWRITES.find((name) => flagOf(header, name));
  if (rewrite) throw unsupportedValue(header, key(rewrite), "doesn't rewrite a text so");
  // Its first files wrongly say that it adds no BOS token, and Ollama's call it "llama".
  if (model === 'gemma4' || (model === 'llama' && pre === 'gemma4'))
    return { ...sentencePiece('never'), listsMerges: true, addsBos: true };
  if (model === 'llama') {
    const scheme = valueOf(
      header,
      key('metaspace.prepend_scheme'),
      z.enum(['always', 'first', 'never']),
    );
    const isOff = flagOf(header, 'add_space_prefix') === false || scheme === 'never';
    const steps = isOff
      ? sentencePiece('never')
      : sentencePiece(scheme ? 'if it has none' : hints.addsSpace, scheme);
    return { ...steps, listsMerges: false, addsBos: addsBos ?? true };
  }
  if (model !== 'gpt2')
    throw unsupportedValue(header, key('model'), 'reads gpt2, llama and gemma4');
  const rule = PRE_TOKENIZERS.get(pre === '' || pre === 'default' ? (hints.pre ?? pre) : pre);
  if (!rule) {
    const known = [...PRE_TOKENIZERS.keys()].join(', ');
    throw unsupportedValue(header, key('pre'), `splits a text into words only as ${known} do`);
  }
  return {
    steps: {
      normalizer: (flagOf(header, 'normalizer.nfc') ?? rule.composes) ? { type: 'NFC' } : null,
      pre_tokenizer: { type: 'Sequence', pretokenizers: rule.steps },
      decoder: { type: 'ByteLevel', add_prefix_space: false, trim_offsets: true },
    },
    model: { ignore_merges: rule.ignoresMerges ?? false },
    listsMerges: true,
    addsBos: addsBos ?? rule.addsBos ?? false,
  };
}

/** SentencePiece writes a space as ▁, and may put one before a text and, unless the scheme is `first`, after each added token. */
function sentencePiece(
  addsSpace: TokenizerHints['addsSpace'] = 'always',
  scheme = 'always',
): Pick<Kind, 'steps' | 'model'> {
  const replace = (from: string, content: string): object => ({
    type: 'Replace',
    pattern: { String: from },
    content,
  });
  const prepend = addsSpace === 'always' ? [{ type: 'Prepend', prepend: '▁' }] : [];
  const metaspace = { type: 'Metaspace', replacement: '▁', prepend_scheme: scheme, split: false };
  const strip = addsSpace === 'never' ? [] : [{ type: 'Strip', content: ' ', start: 1, stop: 0 }];
  const decoders = [replace('▁', ' '), { type: 'ByteFallback' }, { type: 'Fuse' }, ...strip];
  return {
    steps: {
      normalizer: { type: 'Sequence', normalizers: [...prepend, replace(' ', '▁')] },
      pre_tokenizer: addsSpace === 'if it has none' ? metaspace : null,
      decoder: { type: 'Sequence', decoders },
    },
    model: { byte_fallback: true, fuse_unk: true },
  };
}

/** Without those that only fill the embedding's spare rows. */
function tokensOf(header: GgufHeader, texts: readonly string[], kind: Kind): Token[] {
  const types = valueOf(header, key('token_type'), z.array(z.int()).min(texts.length));
  const seen = new Set<string>();
  return texts.flatMap((text, id) => {
    const type = types?.[id] ?? TYPES.normal;
    if (type === TYPES.unused || text === '') return [];
    // Added tokens are found before spaces are rewritten. llama.cpp's converter allows for that, Ollama's doesn't.
    const isSpaces = !kind.listsMerges && type === TYPES.userDefined && /^▁+$/.test(text);
    const content = isSpaces ? ' '.repeat(text.length) : text;
    if (seen.has(content))
      throw damagedGguf(
        header.name,
        `it has the token ${JSON.stringify(text.slice(0, 100))} twice`,
      );
    seen.add(content);
    return { id, content, type };
  });
}

type Named = Record<'bos' | 'eos' | 'unk' | 'pad', Token | undefined>;

function namedTokens(header: GgufHeader, tokens: readonly Token[], kind: Kind): Named {
  const find = (name: string, inSentencePiece?: number): Token | undefined => {
    const given = valueOf(header, key(`${name}_token_id`), z.int());
    const id = given ?? (kind.listsMerges ? undefined : inSentencePiece);
    return tokens.find((token) => token.id === id);
  };
  return {
    bos: find('bos', 1),
    eos: find('eos', 2),
    unk: find('unknown', 0),
    pad: find('padding'),
  };
}

function endTokens(
  header: GgufHeader,
  ids: ReadonlyMap<string, number>,
  eos: Token | undefined,
  count: number,
): number[] {
  const idsOf = (name: string): number[] =>
    [valueOf(header, key(name), z.union([z.int(), z.array(z.int()).max(256)])) ?? []].flat();
  const given = [eos?.id ?? [], ...['eos_token_ids', 'eot_token_id', 'eom_token_id'].map(idsOf)];
  const known = END_TOKENS.map((name) => ids.get(name) ?? []);
  // In Harmony, this one ends a message, and the answer goes on with the next.
  const inner = ids.has('<|return|>') ? ids.get('<|end|>') : undefined;
  const all = new Set([...given, ...known].flat());
  return [...all].filter((id) => id >= 0 && id < count && id !== inner);
}

type Merge = [left: string, right: string];

/** A merge of a token that has been renamed or left out can't apply, and the library would refuse it. */
function listedMerges(header: GgufHeader, ids: ReadonlyMap<string, number>): Merge[] {
  return requiredValue(header, key('merges'), z.array(z.string()))
    .map((merge): Merge => {
      const space = merge.indexOf(' ', 1);
      return space < 0 ? ['', ''] : [merge.slice(0, space), merge.slice(space + 1)];
    })
    .filter(([left, right]) => ids.has(left) && ids.has(right) && ids.has(left + right));
}

/** SentencePiece joins the two neighbours whose joined token has the best score. */
function scoredMerges(
  header: GgufHeader,
  tokens: readonly Token[],
  ids: ReadonlyMap<string, number>,
): Merge[] {
  const given = valueOf(header, key('scores'), z.array(z.number())) ?? [];
  const pieces = tokens.filter(({ type }) => type === TYPES.normal);
  // A file that was made of a tokenizer.json has one score for all. Their order then says the same.
  const isScored = new Set(pieces.map(({ id }) => given[id])).size > 1;
  const merges: { pair: Merge; score: number }[] = [];
  for (const { id, content } of pieces) {
    if (content.length > MAX_PIECE_LENGTH)
      throw damagedGguf(header.name, `token ${id} has more than ${MAX_PIECE_LENGTH} characters`);
    for (let cut = 1; cut < content.length; cut++) {
      const pair: Merge = [content.slice(0, cut), content.slice(cut)];
      if (ids.has(pair[0]) && ids.has(pair[1]))
        merges.push({ pair, score: isScored ? (given[id] ?? 0) : -id });
    }
    if (merges.length > MAX_LIST_ITEMS)
      throw damagedGguf(header.name, `its tokens have more than ${MAX_LIST_ITEMS} merges`);
  }
  // Of equal scores SentencePiece takes the leftmost, so a run of spaces grows from its start.
  merges.sort((a, b) => b.score - a.score || b.pair[0].length - a.pair[0].length);
  return merges.map(({ pair }) => pair);
}

function postProcessor({ before, after }: Record<string, Token | undefined>): object | null {
  const used = [before, after].filter((token) => token !== undefined);
  if (used.length === 0) return null;
  const special = (token: Token | undefined): object[] =>
    token ? [{ SpecialToken: { id: token.content, type_id: 0 } }] : [];
  const framed = (id: string): object[] => [
    ...special(before),
    { Sequence: { id, type_id: 0 } },
    ...special(after),
  ];
  return {
    type: 'TemplateProcessing',
    single: framed('A'),
    pair: ['A', 'B'].flatMap(framed),
    special_tokens: Object.fromEntries(
      used.map(({ id, content }) => [content, { id: content, ids: [id], tokens: [content] }]),
    ),
  };
}

/** One text, or a list by name. */
function templatesOf(header: GgufHeader): unknown {
  const named = header.keys
    .filter((name) => `${name}.`.startsWith(`${TEMPLATE}.`))
    .map((name) => ({
      name: name.slice(TEMPLATE.length + 1) || 'default',
      template: requiredValue(header, name, z.string()),
    }))
    .filter(({ template }) => template !== '');
  if (named.length === 0) return undefined;
  return named.every(({ name }) => name === 'default') ? at(named, 0).template : named;
}

const THOUGHT_MARKERS = /<\/think>|\[\/THINK\]|<\|channel/;
/** What llama.cpp samples with where a file doesn't say. */
const USUAL_SAMPLING = { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 };

/**
 * The converter copies these from generation_config.json, but older ones didn't. Without them the model
 * is greedy, unless it thinks: greedy thoughts tend to go round in circles until the context is full.
 */
function samplingOf(header: GgufHeader, template: unknown): object {
  const read = (name: string): number | undefined => {
    const value = valueOf(header, `general.sampling.${name}`, z.number());
    // As float32, 0.6 has become 0.6000000238.
    return value === undefined ? undefined : Number(value.toPrecision(7));
  };
  const drawn = {
    temperature: read('temp'),
    top_k: read('top_k'),
    top_p: read('top_p'),
    min_p: read('min_p'),
  };
  const isSaid = Object.values(drawn).some((value) => value !== undefined);
  const thinks = THOUGHT_MARKERS.test(JSON.stringify(template ?? ''));
  const suppressed = valueOf(header, key('suppress_tokens'), z.array(z.int()));
  return {
    do_sample: isSaid || thinks,
    ...(thinks && !isSaid ? USUAL_SAMPLING : drawn),
    suppress_tokens: suppressed,
    repetition_penalty: read('penalty_repeat'),
  };
}
