// What the dialects share that write one answer in a form of their own, whole or as a stream.
import type { FastifyReply } from 'fastify';
import type { StagecoachError } from '../../shared/errors.ts';
import { asWritten, parseWritten } from '../../shared/written-json.ts';
import type { Host } from '../host.ts';
import { CHAT } from '../tasks/chat.ts';
import { COMPLETION } from '../tasks/completion.ts';
import type { Generation, GenerationListener } from '../tasks/generator.ts';
import type { Growth } from '../tasks/text/choice.ts';
import type { Piece } from '../tasks/text/message-parser.ts';
import type { GenerationRequest } from '../tasks/text/request.ts';
import { streamLive } from './live-stream.ts';
import { clientGone } from './responses.ts';

/** Writes one answer. It hears of every step even if nothing is streamed, so both forms come from one state. */
export interface AnswerWriter<Event> {
  readonly contentType: string;
  frame(event: Event): string;
  /** `promptTokens` is 0 if the stream has to begin while the request still waits. */
  opening(promptTokens: number): Event[];
  heartbeat(): Event;
  growth(growth: Growth): Event[];
  closing(generation: Generation): Event[];
  failure(error: StagecoachError): Event;
  /** The reply without a stream. It is asked for after `closing`. */
  whole(generation: Generation): object;
}

export function answerWith<Event>(
  host: Host,
  request: GenerationRequest,
  reply: FastifyReply,
  writer: AnswerWriter<Event>,
): Promise<string | undefined> {
  const client = `${reply.request.ip} ${request.user ?? ''}`;
  const task = request.messages ? CHAT : COMPLETION;
  const framed = (events: Event[]): string => events.map((event) => writer.frame(event)).join('');
  let isOpen = false;
  const open = (promptTokens: number): Event[] => {
    const events = isOpen ? [] : writer.opening(promptTokens);
    isOpen = true;
    return events;
  };
  return host.track(clientGone(reply), async (signal) => {
    const generate = (listener: Partial<GenerationListener>): Promise<Generation> =>
      host.generator.answer(request, { client, task, signal, ...listener });
    if (!request.stream) {
      const generation = await generate({ onGrowth: (_, growth) => void writer.growth(growth) });
      writer.closing(generation);
      reply.type('application/json');
      return asWritten(writer.whole(generation));
    }
    const form = {
      contentType: writer.contentType,
      heartbeat: () => framed([...open(0), writer.heartbeat()]),
      failure: (error: StagecoachError) => writer.frame(writer.failure(error)),
    };
    return streamLive(reply, form, async (send) => {
      const generation = await generate({
        onStart: (_model, promptTokens) => void send(framed(open(promptTokens))),
        onGrowth: (_index, growth) => send(framed(writer.growth(growth))),
      });
      return framed(writer.closing(generation));
    });
  });
}

export async function promptTokensOf(
  host: Host,
  request: GenerationRequest,
  reply: FastifyReply,
): Promise<number> {
  const { ids } = await host.track(clientGone(reply), (signal) =>
    host.generator.tokenize(request, signal),
  );
  return ids.length;
}

/** A server-sent event that is named after its type. */
export function namedEvent(event: { readonly type: string }): string {
  return `event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`;
}

/** A call's arguments, which `asWritten` puts on one line with all their digits. Undefined if they were cut short. */
export function argumentsIn(text: string): Record<string, unknown> | undefined {
  try {
    // In JSON a line can break only between two tokens.
    return parseWritten(text.replace(/[\r\n]/g, ' ')) as Record<string, unknown>;
  } catch {
    return undefined;
  }
}

/** A stretch of an answer: thoughts, content, or one call, whose text is its arguments. */
export type Block = { readonly index: number; text: string } & (
  | { readonly kind: 'reasoning' | 'content' }
  | { readonly kind: 'call'; readonly id: string; readonly name: string }
);

/** A dialect's events for a block. When one begins, its text is still empty. */
export interface BlockEvents<Event> {
  begin(block: Block): Event[];
  add(block: Block, text: string): Event[];
  end(block: Block): Event[];
}

/** Sorts an answer's pieces into blocks, of which one is open at a time. */
export class Blocks<Event> {
  readonly all: Block[] = [];

  constructor(private readonly events: BlockEvents<Event>) {}

  add(pieces: readonly Piece[]): Event[] {
    return pieces.flatMap((piece) => {
      const index = this.all.length;
      if (piece.kind === 'call') return this.begin({ ...piece, index, text: '' });
      const isNew = piece.kind !== 'arguments' && piece.kind !== this.all.at(-1)?.kind;
      const begun = isNew ? this.begin({ kind: piece.kind, index, text: '' }) : [];
      const block = this.all.at(-1);
      if (!block) return [];
      block.text += piece.text;
      return [...begun, ...this.events.add(block, piece.text)];
    });
  }

  /** Ends the last block. An answer without any gets an empty text, since clients read its first block. */
  finish(): Event[] {
    const begun = this.all.length > 0 ? [] : this.begin({ kind: 'content', index: 0, text: '' });
    return [...begun, ...this.endLast()];
  }

  private begin(block: Block): Event[] {
    const ended = this.endLast();
    this.all.push(block);
    return [...ended, ...this.events.begin(block)];
  }

  private endLast(): Event[] {
    const last = this.all.at(-1);
    return last ? this.events.end(last) : [];
  }
}
