import { randomBytes } from 'node:crypto';
import type { ToolCall } from '../../../shared/bridge.ts';
import { readArguments } from './call-arguments.ts';
import type { Tool } from './chat-fields.ts';
import { argumentsSchemaOf, type Demands } from './constraint.ts';
import { HARMONY, HEADER_STARTS, readHeader } from './harmony.ts';
import type { Manner } from './manner.ts';
import { TextReader, type Reading } from './text-reader.ts';
import { callStarts, type Dialect, type Phrase } from './tool-dialects.ts';

type TextKind = 'content' | 'reasoning';

/** A piece of a message. A call's first piece has its id and name; the others add to its arguments. */
export type Piece =
  | { readonly kind: TextKind; readonly text: string }
  | { readonly kind: 'call'; readonly index: number; readonly id: string; readonly name: string }
  | { readonly kind: 'arguments'; readonly index: number; readonly text: string };

/**
 * Sorts an answer's text into thoughts, content and calls as it comes, however it is cut into pieces.
 * Calls are held to a grammar, so their form is known exactly.
 */
export class MessageParser {
  content = '';
  reasoning = '';
  readonly calls: (ToolCall & { function: { arguments: string } })[] = [];
  private readonly reader = new TextReader();
  private readonly reading: Reading;
  private readonly pieces: Piece[] = [];
  /** What the text that comes now is part of. */
  private part: TextKind | 'header' | 'call' = 'content';
  /** Goes before the next text, if any comes. */
  private gap = '';
  private isFinal = false;

  /** Without a manner, the whole text is content. */
  constructor(
    private readonly manner: Manner | undefined,
    private readonly demands: Demands,
  ) {
    if (!manner) this.reading = this.readRest();
    else this.reading = manner.hasChannels ? this.readChannels(manner) : this.readMessage(manner);
    this.reading.next();
  }

  get isThinking(): boolean {
    return this.part === 'reasoning';
  }

  /**
   * What a token with this text is, if it comes next. In Harmony it may be `framing` between messages,
   * which no reader sees, or the `end` of the final one. Within a format's content it is only text.
   */
  roleOf(text: string): 'text' | 'framing' | 'end' {
    if (this.part === 'header') return 'framing';
    if (!this.manner?.hasChannels || text !== HARMONY.end || this.part === 'call') return 'text';
    if (!this.isFinal) return 'framing';
    return this.demands.content ? 'text' : 'end';
  }

  push(text: string): Piece[] {
    this.reader.held += text;
    this.reading.next();
    return this.pieces.splice(0);
  }

  /** At the end: what was held back for a marker that never came. A header that was cut short is dropped. */
  flush(): Piece[] {
    if (this.part === 'content' || this.part === 'reasoning')
      this.pass(this.part, this.reader.take(Infinity));
    return this.pieces.splice(0);
  }

  private pass(kind: TextKind, piece: string): void {
    if (piece === '') return;
    const text = this.gap + piece;
    this.gap = '';
    this[kind] += text;
    this.pieces.push({ kind, text });
  }

  /** Passes text on up to one of the markers, which is returned and stays. Without markers it never ends. */
  private passUpTo(markers: readonly string[], kind: TextKind, trims: boolean): Reading<string> {
    this.part = kind;
    return this.reader.until(markers, (text) => this.pass(kind, text), trims);
  }

  private *readRest(): Reading {
    yield* this.passUpTo([], 'content', false);
  }

  private *readMessage(manner: Manner): Reading {
    const { reader, demands } = this;
    const { dialect, thoughts, thinking } = manner;
    const triggers = demands.tools.length > 0 ? dialect.triggers : [];
    const isFree = !demands.content && !demands.mustCall;
    const mayThink = thinking === 'maybe' || (thinking === 'unlikely' && isFree);
    const { recurs, begin, dropped = [] } = thoughts;
    const thinks = thinking === 'begun' || (mayThink && (yield* this.takesAfterSpace(begin)));
    // Where calls are optional, their grammar takes over at a trigger, also within thoughts.
    if (thinks) yield* this.readThoughts(manner, isFree ? triggers : []);
    if (!isFree) return yield* this.readBound(dialect);
    const markers = [...triggers, ...(thinks || recurs ? dropped : []), ...(recurs ? [begin] : [])];
    for (;;) {
      const marker = yield* this.passUpTo(markers, 'content', triggers.length > 0);
      if (triggers.includes(marker)) return yield* this.readCalls(dialect);
      reader.take(marker.length);
      if (marker === begin) yield* this.readThoughts(manner, triggers);
    }
  }

  /** Content that follows a format may contain any marker, so a call can only be at the very start. */
  private *readBound(dialect: Dialect): Reading {
    const names = this.demands.tools.map((tool) => tool.function.name);
    const isCall = names.length > 0 && (yield* this.reader.sees(callStarts(dialect, names)));
    yield* isCall ? this.readCalls(dialect) : this.readRest();
  }

  /** The white space stays if something else follows it. */
  private *takesAfterSpace(marker: string): Reading<boolean> {
    const { reader } = this;
    for (; ; yield) {
      const text = reader.held.trimStart();
      if (text.startsWith(marker)) reader.held = text.slice(marker.length);
      if (text.startsWith(marker) || !marker.startsWith(text)) return text.startsWith(marker);
    }
  }

  private *readThoughts({ thoughts }: Manner, triggers: readonly string[]): Reading {
    const { reader } = this;
    this.part = 'reasoning';
    yield* reader.skip(/\s/);
    yield* this.passUpTo([thoughts.end, ...triggers], 'reasoning', true);
    this.part = 'content';
    if (!(yield* reader.takes([thoughts.end]))) return;
    yield* reader.skip(/\n/);
    if (thoughts.beforeAnswer) yield* reader.takes([thoughts.beforeAnswer]);
    yield* reader.skip(/\n/);
  }

  private *readCalls(dialect: Dialect): Reading {
    this.part = 'call';
    for (let before: Phrase | null = dialect.opening; before; before = dialect.separator) {
      // After the last call, no separator ever comes.
      yield* this.readPhrase(before);
      const name = yield* this.reader.match(/^[\w.:-]+(?=[^\w.:-])/);
      const tool = this.toolOf(name);
      if (!tool) return;
      yield* this.readPhrase(dialect.header);
      yield* this.readCall(tool, dialect);
    }
  }

  private *readPhrase(phrase: Phrase): Reading {
    if (typeof phrase !== 'string') yield* this.reader.match(new RegExp(`^(${phrase.pattern})`));
    else while ((yield* this.reader.takes([phrase])) === undefined) yield;
  }

  private toolOf(name: string | undefined): Tool | undefined {
    return this.demands.tools.find((tool) => tool.function.name === name);
  }

  private *readCall(tool: Tool, { notation }: Dialect): Reading {
    const [index, id] = [this.calls.length, `call_${randomBytes(12).toString('hex')}`];
    const called = { name: tool.function.name, arguments: '' };
    this.part = 'call';
    this.calls.push({ id, type: 'function', function: called });
    this.pieces.push({ kind: 'call', index, id, name: called.name });
    yield* readArguments(this.reader, notation, argumentsSchemaOf(tool), (text) => {
      called.arguments += text;
      // One token's signs and words make one piece.
      const last = this.pieces.at(-1);
      if (last?.kind !== 'arguments') this.pieces.push({ kind: 'arguments', index, text });
      else this.pieces.splice(-1, 1, { ...last, text: last.text + text });
    });
  }

  private *readChannels({ dialect }: Manner): Reading {
    const { reader } = this;
    if (!(yield* reader.sees(HEADER_STARTS))) return yield* this.readRest();
    for (;;) {
      let header = '';
      this.part = 'header';
      yield* reader.until([HARMONY.message], (text) => (header += text));
      reader.take(HARMONY.message.length);
      const { tool: name, channel } = readHeader(header);
      const tool = this.toolOf(name);
      if (tool) return yield* this.readCall(tool, dialect);
      const kind = channel === 'analysis' ? 'reasoning' : 'content';
      this.gap = this[kind] === '' ? '' : '\n\n';
      // No message follows the final one, so it may quote any marker.
      this.isFinal = channel === 'final';
      if (this.isFinal) return yield* this.readRest();
      yield* this.passUpTo([HARMONY.end], kind, false);
      this.gap = '';
    }
  }
}
