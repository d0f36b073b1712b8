import { createParser } from 'eventsource-parser';
import { z } from 'zod';
import { messageOf, StagecoachError } from '../../../shared/errors.ts';
import {
  isFailure,
  jsonIn,
  MAX_REPLY_BYTES,
  ServerError,
  serverWords,
  textOf,
  type Reply,
} from './server.ts';

const text = z.string().nullish();
const said = z.object({ content: text, reasoning_content: text, reasoning: text }).nullish();
const tokens = z.int().nonnegative().nullish();

const chunkSchema = z.object({
  model: text,
  choices: z.array(z.object({ text, delta: said, message: said, finish_reason: text })).nullish(),
  usage: z.object({ prompt_tokens: tokens, completion_tokens: tokens }).nullish(),
});
export type Chunk = z.infer<typeof chunkSchema>;

interface Event {
  readonly data: string;
  readonly isError: boolean;
}

/** The events of a stream. A server that does not stream gives its whole reply as the only one. */
async function* eventsOf({ headers, body }: Reply): AsyncGenerator<Event> {
  const events: Event[] = [];
  const parser = createParser({
    onEvent: ({ event, data }) => events.push({ data, isError: event === 'error' }),
    onError({ field, value }) {
      // llama.cpp's older way, which is no field of the standard.
      if (field === 'error') events.push({ data: value ?? '', isError: true });
    },
  });
  const decoder = new TextDecoder();
  const declaresStream = String(headers['content-type']).includes('event-stream');
  const pieces = declaresStream
    ? (body as AsyncIterable<Buffer>)
    : [Buffer.from(await textOf(body))];
  let pendingBytes = 0;
  for await (const piece of pieces) {
    const content = decoder.decode(piece, { stream: true });
    if (!declaresStream && !/^(data|event):/m.test(content)) {
      yield { data: content, isError: false };
      return;
    }
    parser.feed(content);
    pendingBytes = events.length > 0 ? 0 : pendingBytes + piece.length;
    if (pendingBytes > MAX_REPLY_BYTES)
      throw new Error(`an event has over ${MAX_REPLY_BYTES} bytes`);
    yield* events.splice(0);
  }
  // Some servers leave out the empty line after their last event. Half an event means that the stream was cut.
  parser.feed('\n\n');
  yield* events.filter(({ data }) => data === '[DONE]' || jsonIn(data) !== undefined);
}

/** The chunks of an answer. Throws the server's error, and unless the answer comes to its end. */
export async function* chunksOf(url: string, reply: Reply): AsyncGenerator<Chunk> {
  const cutShort = (how: string): StagecoachError =>
    new StagecoachError(
      'stream_cut',
      `The answer from ${url} was cut short: ${how}.`,
      "See the server's log, and that of any proxy before it.",
    );
  let isFinished = false;
  try {
    for await (const { data, isError } of eventsOf(reply)) {
      if (data.trim() === '[DONE]') return;
      if (data.trim() === '' && !isError) continue;
      const json = jsonIn(data);
      const chunk = chunkSchema.safeParse(json).data;
      if (isError || isFailure(json) || !chunk) throw new ServerError(url, 200, serverWords(data));
      const reason = chunk.choices?.[0]?.finish_reason;
      if (reason === 'abort' || reason === 'error') throw cutShort(`it ended with "${reason}"`);
      isFinished ||= Boolean(reason);
      yield chunk;
    }
  } catch (error) {
    throw error instanceof StagecoachError ? error : cutShort(messageOf(error));
  }
  if (!isFinished) throw cutShort('it has neither a finish reason nor [DONE]');
}
