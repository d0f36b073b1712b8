// Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks on, as transformers has them.
import { SPACE, strip } from './strings.ts';
import { table } from './values.ts';

interface Token {
  /** A `word` is a name, a sign such as `==`, or a tag's delimiter. */
  readonly kind: 'text' | 'word' | 'string' | 'number' | 'end';
  readonly text: string;
  /** Where it starts in the template. */
  readonly offset: number;
}

const sticky = (pattern: string): RegExp =>
  new RegExp(pattern.replaceAll(String.raw`\s`, SPACE), 'suy');
const BLOCK_END = String.raw`\+%\}|-%\}\s*|%\}\n?`;
const PATTERNS = {
  opening: sticky(String.raw`(.*?)(?:(\{[{%#])([-+]?)|$)`),
  comment: sticky(String.raw`.*?(?:\+#\}|-#\}\s*|#\}\n?)`),
  raw: sticky(String.raw`\s*raw\s*(?:-%\}\s*|%\})`),
  rawText: sticky(String.raw`(.*?)\{%([-+]?)\s*endraw\s*(?:${BLOCK_END})`),
  blockEnd: sticky(BLOCK_END),
  outputEnd: sticky(String.raw`-\}\}\s*|\}\}`),
  space: sticky(String.raw`\s*`),
  string: sticky(String.raw`'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"`),
  // After a dot, as in `pairs.0.1`, a number is whole.
  number: sticky(String.raw`0[xX][\da-fA-F]+|(?<!\.)\d[\d_]*(?:\.\d[\d_]*)?(?:[eE][+-]?\d+)?|\d+`),
  word: sticky(String.raw`[\p{ID_Start}_]\p{ID_Continue}*|[=!<>]=|\*\*|//|[-+*/%~<>=.,:|()[\]{}]`),
};
const ESCAPE = /\\(?:([0-7]{1,3})|(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8})|.)/gs;
const CONTROLS = table({ a: '\x07', b: '\b', f: '\f', n: '\n', r: '\r', t: '\t', v: '\v' });

/** The value of a string literal. As in Python, an unknown escape keeps its backslash. */
function unescaped(literal: string): string {
  return literal.slice(1, -1).replace(ESCAPE, (whole, octal?: string, hex?: string) => {
    if (octal) return String.fromCodePoint(parseInt(octal, 8));
    if (hex) return String.fromCodePoint(parseInt(hex.slice(1), 16));
    const sign = whole.charAt(1);
    if (`\\'"`.includes(sign)) return sign;
    return sign === '\n' ? '' : (CONTROLS.get(sign) ?? whole);
  });
}

/** A template's tokens, and the parser's place in them. */
export class Tokens {
  private readonly source: string;
  private readonly tokens: Token[] = [];
  private offset = 0;
  private index = 0;

  constructor(template: string) {
    this.source = template.replace(/\r\n?/g, '\n').replace(/\n$/, '');
    while (this.offset < this.source.length) this.cutTextAndTag();
  }

  peek(ahead = 0): Token {
    return this.tokens[this.index + ahead] ?? { kind: 'end', text: '', offset: this.offset };
  }

  next(): Token {
    const token = this.peek();
    this.index += 1;
    return token;
  }

  /** Whether these words come next. */
  sees(...words: string[]): boolean {
    return words.every(
      (word, ahead) => this.peek(ahead).kind === 'word' && this.peek(ahead).text === word,
    );
  }

  /** Moves past these words, if they come next. */
  takes(...words: string[]): boolean {
    if (!this.sees(...words)) return false;
    this.index += words.length;
    return true;
  }

  expect(word: string): void {
    if (!this.takes(word)) throw this.unexpected(`"${word}"`);
  }

  seesName(): boolean {
    return this.peek().kind === 'word' && /^[\p{ID_Start}_]/u.test(this.peek().text);
  }

  name(): string {
    if (!this.seesName()) throw this.unexpected('a name');
    return this.next().text;
  }

  /** Reads items with commas between them, and then `end`. */
  list<Item>(end: string, read: () => Item): Item[] {
    const items: Item[] = [];
    while (!this.takes(end)) {
      items.push(read());
      if (!this.sees(end)) this.expect(',');
    }
    return items;
  }

  unexpected(wanted: string): Error {
    const { kind, text, offset } = this.peek();
    const found = kind === 'end' ? 'the end' : `"${text.slice(0, 40)}"`;
    return this.error(`expected ${wanted}, but found ${found}`, offset);
  }

  private error(message: string, offset = this.offset): Error {
    const line = this.source.slice(0, offset).split('\n').length;
    return new Error(`${message}, in line ${line} of the template`);
  }

  private match(name: keyof typeof PATTERNS): RegExpExecArray | null {
    const pattern = PATTERNS[name];
    pattern.lastIndex = this.offset;
    const found = pattern.exec(this.source);
    if (found) this.offset = pattern.lastIndex;
    return found;
  }

  private push(kind: Token['kind'], text: string): void {
    this.tokens.push({ kind, text, offset: this.offset });
  }

  /** `sign` is the `-` or `+` of the tag that follows. */
  private pushText(text: string, start: number, sign: string, isBeforeBlock: boolean): void {
    const stripped = strip(text, 'right');
    const lineStart = text.lastIndexOf('\n') + 1;
    const startsLine = lineStart > 0 || start === 0 || this.source[start - 1] === '\n';
    const isIndent = isBeforeBlock && sign === '' && startsLine && stripped.length <= lineStart;
    if (sign === '-') this.push('text', stripped);
    else this.push('text', isIndent ? text.slice(0, lineStart) : text);
  }

  private cutTextAndTag(): void {
    const start = this.offset;
    const [, text = '', opening, sign = ''] = this.match('opening') ?? [];
    this.pushText(text, start, sign, opening === '{%' || opening === '{#');
    if (opening === '{#') {
      if (!this.match('comment')) throw this.error('a comment has no end');
    } else if (opening === '{%' && this.match('raw')) {
      const raw = this.match('rawText');
      if (!raw) throw this.error('"raw" has no end');
      this.pushText(raw[1] ?? '', raw.index, raw[2] ?? '', true);
    } else if (opening !== undefined) this.cutTag(opening);
  }

  private cutTag(opening: string): void {
    const isBlock = opening === '{%';
    this.push('word', opening);
    // The braces of a dict don't end the tag.
    let depth = 0;
    while (this.match('space') && (depth > 0 || !this.match(isBlock ? 'blockEnd' : 'outputEnd'))) {
      const { kind, text } = this.cutToken();
      this.push(kind, kind === 'string' ? unescaped(text) : text);
      if (text === '{') depth += 1;
      if (text === '}') depth -= 1;
    }
    this.push('word', isBlock ? '%}' : '}}');
  }

  private cutToken(): Omit<Token, 'offset'> {
    for (const kind of ['string', 'number', 'word'] as const) {
      const text = this.match(kind)?.[0];
      if (text !== undefined) return { kind, text };
    }
    throw this.error('a tag has no end, or a sign that Jinja does not know');
  }
}
