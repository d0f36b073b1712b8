// From texts to tokens, in the text program: cut to a length, in pairs, or with their places in the text.
import { at } from '../../../shared/lists.ts';
import { namedTokens } from './tokenizer-config.ts';
import type { Vocabulary } from './vocabulary.ts';

/** One text, or a pair. */
export type Texts = readonly [first: string, second?: string | null];

export interface Encoding {
  readonly ids: readonly number[];
  /** Which of a pair each token belongs to, as the model counts. Absent if all are 0. */
  readonly typeIds?: readonly number[];
  readonly isCut?: boolean;
}

export interface Token {
  readonly id: number;
  /** As the vocabulary spells it, or as the text does if the vocabulary lacks it. */
  readonly piece: string;
  /** In code points. */
  readonly start: number;
  readonly end: number;
  readonly continuesWord: boolean;
}

/** All tokens of a text, and the special ones that go around them. */
export interface Located {
  readonly opening: readonly number[];
  readonly tokens: readonly Token[];
  readonly closing: readonly number[];
}

/** Cutting a text changes the tokens of the word at the cut, and no word has more tokens than this. */
const TOKENS_AT_CUT = 128;
const USUAL_CHARACTERS_PER_TOKEN = 8;

/** All streams wait while a text is tokenised, so of a long one only as much is as gives enough tokens. */
async function enoughOf(
  { tokenizer, config }: Vocabulary,
  text: string,
  maxTokens: number,
): Promise<string> {
  const enough = maxTokens + TOKENS_AT_CUT;
  for (let length = enough * USUAL_CHARACTERS_PER_TOKEN; length < text.length; length *= 4) {
    const part = config.truncation_side === 'left' ? text.slice(-length) : text.slice(0, length);
    if ((await tokenizer.encode(part)).getLength() >= enough) return part;
  }
  return text;
}

/** How many tokens each of a pair keeps. The longer one is cut first, and gets an odd token. */
function sharesOf(first: number, second: number, room: number): [number, number] {
  const shorter = Math.min(first, second, Math.floor(room / 2));
  const longer = Math.min(Math.max(first, second), room - shorter);
  return first > second ? [longer, shorter] : [shorter, longer];
}

/** Cuts as transformers' `longest_first` does. `maxSecond` bounds the second text's own tokens. */
export async function encodeTexts(
  vocabulary: Vocabulary,
  [first, second]: Texts,
  maxTokens: number,
  maxSecond = Infinity,
): Promise<Encoding> {
  const encoding = await vocabulary.tokenizer.encode(
    await enoughOf(vocabulary, first, maxTokens),
    second == null ? null : await enoughOf(vocabulary, second, maxTokens),
  );
  const ids = encoding.getIds();
  const typeIds = second == null ? undefined : encoding.getTypeIds();
  if (ids.length <= Math.min(maxTokens, maxSecond)) return { ids, typeIds };
  // A tokenizer without a step for special tokens doesn't number its texts.
  const isFrame = encoding.getSpecialTokensMask();
  const owners = encoding.getSequenceIds();
  const [ofFirst = [], ofSecond = []] = [0, 1].map((text) =>
    [...ids.keys()].filter((place) => !isFrame[place] && (owners[place] ?? 0) === text),
  );
  const room = Math.max(0, maxTokens - (ids.length - ofFirst.length - ofSecond.length));
  const shares = sharesOf(ofFirst.length, Math.min(ofSecond.length, maxSecond), room);
  const keepsEnd = vocabulary.config.truncation_side === 'left';
  const lost = new Set(
    [ofFirst, ofSecond].flatMap((places, text) =>
      (keepsEnd ? places.toReversed() : places).slice(at(shares, text)),
    ),
  );
  const isKept = (_: number, place: number): boolean => !lost.has(place);
  return { ids: ids.filter(isKept), typeIds: typeIds?.filter(isKept), isCut: lost.size > 0 };
}

/**
 * A text's tokens, with the special ones that the tokenizer puts around it. Past `maxTokens`, the text
 * loses its end, or its start if the config's `truncation_side` says so.
 */
export async function encode(
  vocabulary: Vocabulary,
  text: string,
  maxTokens = Infinity,
): Promise<readonly number[]> {
  return (await encodeTexts(vocabulary, [text], maxTokens)).ids;
}

export function joinPieces({ tokenizer }: Vocabulary, pieces: string[]): string {
  return tokenizer.getDecoder()?.decode(pieces) ?? pieces.join(' ');
}

/** Words begin where transformers' pipeline says: by WordPiece's marks, and otherwise at spaces. */
export async function locateTokens(vocabulary: Vocabulary, text: string): Promise<Located> {
  const { tokenizer, config } = vocabulary;
  const encoding = await tokenizer.encode(text);
  const [ids, offsets] = [encoding.getIds(), encoding.getOffsets()];
  const isFrame = encoding.getSpecialTokensMask();
  const first = isFrame.includes(0) ? isFrame.indexOf(0) : ids.length;
  const last = Math.max(first, isFrame.lastIndexOf(0) + 1);
  const characters = Array.from(text);
  const unknown = namedTokens(config).get('unk_token')?.content ?? '[UNK]';
  const hasMarks = joinPieces(vocabulary, ['a', '##b']) === 'ab';
  const tokens = ids.slice(first, last).map((id, index): Token => {
    const [start = 0, end = 0] = at(offsets, first + index);
    const piece = vocabulary.tokenOf(id);
    if (piece === unknown)
      return { id, piece: characters.slice(start, end).join(''), start, end, continuesWord: false };
    const continuesWord = hasMarks
      ? piece.startsWith('##')
      : start > 0 && characters[start - 1] !== ' ' && characters[start] !== ' ';
    return { id, piece, start, end, continuesWord };
  });
  return { opening: ids.slice(0, first), tokens, closing: ids.slice(last) };
}
