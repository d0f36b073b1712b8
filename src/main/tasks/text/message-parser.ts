import { randomBytes } from 'node:crypto';
import type { ToolCall } from '../../../shared/bridge.ts';
import { at } from '../../../shared/lists.ts';
import type { Manner } from './chat-template.ts';
import { callHeader, type Demands } from './constraint.ts';
import { CALL_START, THINKING } from './tool-dialects.ts';

/** A piece of a message. A call's first piece has its id and name; the others add to its arguments. */
export type Piece =
  | { readonly kind: 'content' | 'reasoning'; readonly text: string }
  | { readonly kind: 'call'; readonly index: number; readonly id: string; readonly name: string }
  | { readonly kind: 'arguments'; readonly index: number; readonly text: string };

type State =
  | 'start'
  | 'thoughts'
  | 'after_thoughts'
  | 'first_words'
  | 'content'
  | 'plain'
  | 'header'
  | 'arguments';

/**
 * Sorts an answer's text into thoughts, content and calls as it comes, however it is cut into pieces.
 * Calls are held to a grammar, so their form is known exactly.
 */
export class MessageParser {
  content = '';
  reasoning = '';
  readonly calls: (ToolCall & { function: { arguments: string } })[] = [];
  private state: State;
  private held = '';
  private readonly pieces: Piece[] = [];
  private json = { depth: 0, isInString: false, isEscaped: false };

  /** Without a manner, the whole text is content. */
  constructor(
    private readonly manner: Manner | undefined,
    private readonly demands: Demands,
  ) {
    const first = { never: 'first_words', maybe: 'start', begun: 'thoughts' } as const;
    this.state = manner ? first[manner.thinking] : 'plain';
  }

  get isThinking(): boolean {
    return this.state === 'thoughts';
  }

  push(text: string): Piece[] {
    this.held += text;
    for (let next = this.advance(); next; next = this.advance()) this.state = next;
    return this.pieces.splice(0);
  }

  /** At the end: what was held back for a marker that never came. */
  flush(): Piece[] {
    if (this.calls.length === 0)
      this.pass(this.isThinking ? 'reasoning' : 'content', this.held.length);
    return this.pieces.splice(0);
  }

  /** Passes on what is certain, and returns the next state if this one has ended. */
  private advance(): State | undefined {
    const { held, demands } = this;
    const trigger = this.manner?.dialect.trigger ?? '';
    switch (this.state) {
      case 'start': {
        const text = held.trimStart();
        if (!text.startsWith(THINKING.begin))
          return THINKING.begin.startsWith(text) ? undefined : 'first_words';
        this.held = text.slice(THINKING.begin.length);
        return 'thoughts';
      }
      case 'thoughts':
        if (this.reasoning === '') this.held = held.trimStart();
        // Where calls are optional, their grammar takes over at the trigger, also within thoughts.
        if (
          demands.tools.length > 0 &&
          !demands.content &&
          !demands.mustCall &&
          this.startOf(trigger) < this.startOf(THINKING.end)
        )
          return this.passUpTo(trigger, 'reasoning') ? 'header' : undefined;
        if (!this.passUpTo(THINKING.end, 'reasoning')) return undefined;
        this.held = this.held.trimStart().slice(THINKING.end.length);
        return 'after_thoughts';
      case 'after_thoughts':
        this.held = held.replace(/^\n+/, '');
        return this.held === '' ? undefined : 'first_words';
      case 'first_words':
        if (demands.tools.length === 0) return 'plain';
        if (!demands.content) return 'content';
        // Content that follows a format may contain the trigger, so only one at the very start is a call.
        if (held.startsWith(trigger)) return 'header';
        return trigger.startsWith(held) ? undefined : 'plain';
      case 'content':
        return this.passUpTo(trigger, 'content') ? 'header' : undefined;
      case 'plain':
        this.pass('content', held.length);
        return undefined;
      case 'header':
        return this.readHeader();
      case 'arguments':
        return this.readArguments();
    }
  }

  private pass(kind: 'content' | 'reasoning', length: number): void {
    const text = this.take(length);
    this[kind] += text;
    if (text !== '') this.pieces.push({ kind, text });
  }

  private take(length: number): string {
    const text = this.held.slice(0, length);
    this.held = this.held.slice(length);
    return text;
  }

  /** Passes on the text before a marker or its possible start, less trailing space. True if the marker is whole. */
  private passUpTo(marker: string, kind: 'content' | 'reasoning'): boolean {
    this.pass(kind, this.held.slice(0, this.startOf(marker)).trimEnd().length);
    return this.held.includes(marker);
  }

  /** Where a marker is, or may be beginning; or else the end of what is held. */
  private startOf(marker: string): number {
    const { held } = this;
    const found = held.indexOf(marker);
    let start = found >= 0 ? found : Math.max(0, held.length - marker.length);
    while (found < 0 && !marker.startsWith(held.slice(start))) start++;
    return start;
  }

  private readHeader(): State | undefined {
    if (!this.manner) return 'plain';
    const { dialect } = this.manner;
    const index = this.calls.length;
    const before = index === 0 ? dialect.opening : `}${dialect.separator ?? ''}`;
    const text = this.held.trimStart();
    let mayBeCall = index > 0;
    for (const tool of this.demands.tools) {
      const header = before + CALL_START + callHeader(tool, dialect);
      mayBeCall ||= header.startsWith(text);
      if (!text.startsWith(header)) continue;
      const { name } = tool.function;
      const id = `call_${randomBytes(12).toString('hex')}`;
      this.held = text.slice(header.length);
      this.calls.push({ id, type: 'function', function: { name, arguments: '' } });
      this.pieces.push({ kind: 'call', index, id, name });
      return 'arguments';
    }
    return mayBeCall ? undefined : 'plain';
  }

  private readArguments(): State | undefined {
    const { json, held } = this;
    let length = 0;
    let isClosed = false;
    while (length < held.length && !isClosed) {
      const character = held.charAt(length++);
      if (json.isEscaped) json.isEscaped = false;
      else if (character === '"') json.isInString = !json.isInString;
      else if (json.isInString) json.isEscaped = character === '\\';
      else if (character === '{') json.depth += 1;
      else if (character === '}') isClosed = --json.depth === 0;
    }
    const text = this.take(length);
    const index = this.calls.length - 1;
    if (text !== '') {
      at(this.calls, index).function.arguments += text;
      this.pieces.push({ kind: 'arguments', index, text });
    }
    return isClosed ? 'header' : undefined;
  }
}
