// A tokenizer turns `<|im_end|>` into the token that ends a turn, wherever it stands. In a pasted file or
// a tool's result, it could so end the message and begin one of the system's. We put a mark inside each
// such text before the template sees it. The tokenizer then finds no token there, and removes the mark.
import { randomInt } from 'node:crypto';
import type { TokenizerDescription } from './tokenizer-config.ts';

export interface AddedToken {
  readonly id: number;
  readonly content: string;
  readonly special: boolean;
  /** Whether it is looked for after the normalizer has run. */
  readonly normalized: boolean;
}

/** Digits pass unchanged through a template's filters, and no client can guess these. */
const newMark = (): string => String(randomInt(1e14, 2e14));
/** The normalizer removes the first mark, so the text gets its usual tokens. The second outlasts it. */
const [EARLY_MARK, LATE_MARK] = [newMark(), newMark()];

/** A tokenizer's first steps, changed so that they remove the marks. */
export function removingMarks(description: TokenizerDescription): Partial<TokenizerDescription> {
  const replace = { type: 'Replace', pattern: { String: EARLY_MARK }, content: '' };
  const split = {
    type: 'Split',
    pattern: { String: LATE_MARK },
    behavior: 'Removed',
    invert: false,
  };
  return {
    normalizer: { type: 'Sequence', normalizers: [replace, description.normalizer ?? []].flat() },
    pre_tokenizer: {
      type: 'Sequence',
      pretokenizers: [split, description.pre_tokenizer ?? []].flat(),
    },
  };
}

export function withoutMarks(text: string): string {
  return text.replaceAll(EARLY_MARK, '').replaceAll(LATE_MARK, '');
}

/** Added tokens also stand for runs of spaces, or HTML's tags. Those steer nothing, unless `spoken` has them. */
export function isControl({ content, special }: AddedToken, spoken: string): boolean {
  return (
    special || /^<\||\|>$/.test(content) || (/^[<[]/.test(content) && spoken.includes(content))
  );
}

/** Makes a function that keeps these tokens from being found in a text. */
export function escaperOf(tokens: readonly AddedToken[]): (text: string) => string {
  const kinds = [false, true].flatMap((isLate) => {
    const texts = tokens
      .filter(({ normalized }) => normalized === isLate)
      .map(({ content }) => content.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&'));
    if (texts.length === 0) return [];
    const firstCharacter = new RegExp(`(?=${texts.join('|')}).`, 'gsu');
    return [{ firstCharacter, mark: isLate ? LATE_MARK : EARLY_MARK }];
  });
  // The late marks come first: once an early one is removed, the text is searched again.
  return (text) =>
    kinds.reduceRight(
      (marked, { firstCharacter, mark }) => marked.replace(firstCharacter, (one) => one + mark),
      text,
    );
}
