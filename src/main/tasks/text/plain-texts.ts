import type { Vocabulary } from './vocabulary.ts';

/** Ends each token's text in the table. A token that holds it is left out. */
const END = '\0';
/** A broken character waits for its end. */
const NEEDS_CONTEXT = /[\0\uFFFD]/;
/** Most tokens are such, and need no way through bytes. A byte-level tokenizer writes a space as Ġ. */
const ASCII_TOKEN = /^[!-~Ġ]*$/;

/** For the text program: each token's text, where that is the same wherever the token stands. */
export function tableOf(
  { added, isPlainBytes, tokenOf, bytesOf }: Vocabulary,
  size: number,
): string {
  const texts = Array.from({ length: isPlainBytes ? size : 0 }, (_, id) => {
    const token = added.has(id) ? '' : tokenOf(id);
    if (ASCII_TOKEN.test(token)) return token.replaceAll('Ġ', ' ');
    const text = bytesOf(id).toString();
    return NEEDS_CONTEXT.test(text) ? '' : text;
  });
  return [...texts, ''].join(END);
}

/** The host's copy of that table. With it, the host need not wake the text program for every token. */
export class PlainTexts {
  private readonly starts = [0];

  constructor(private readonly table: string) {
    for (let end = table.indexOf(END); end >= 0; end = table.indexOf(END, end + 1))
      this.starts.push(end + 1);
  }

  /** Empty for a token that must be decoded with its neighbours. */
  of(token: number): string {
    const next = this.starts[token + 1];
    return next === undefined ? '' : this.table.slice(this.starts[token], next - 1);
  }
}
