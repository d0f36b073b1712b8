import type { FastifyReply } from 'fastify';
import { asStagecoachError, type StagecoachError } from '../../shared/errors.ts';
import { startStream, write } from './responses.ts';

/** Proxies commonly give up after 60 s of silence, and coding agents after 300 s. A long prompt takes longer. */
export const HEARTBEAT_INTERVAL_MS = 15_000;

export const EVENT_STREAM = 'text/event-stream; charset=utf-8';

export interface StreamForm {
  readonly contentType: string;
  /** What to send when there has been nothing to send for a while. */
  heartbeat(): string;
  /** The end of a stream whose work has failed. */
  failure(error: StagecoachError): string;
}

/**
 * Streams what `work` sends, and then what it returns. The headers wait for the first text or heartbeat,
 * so that an earlier failure can have its own HTTP status.
 */
export async function streamLive(
  reply: FastifyReply,
  form: StreamForm,
  work: (send: (text: string) => Promise<void>) => Promise<string>,
): Promise<undefined> {
  const { raw } = reply;
  const send = async (text: string): Promise<void> => {
    if (!raw.headersSent) startStream(reply, form.contentType);
    if (text === '') return;
    heartbeats.refresh();
    await write(reply, text);
  };
  const heartbeats = setInterval(() => {
    if (!raw.writableNeedDrain) void send(form.heartbeat());
  }, HEARTBEAT_INTERVAL_MS);
  try {
    raw.end(await work(send));
  } catch (error) {
    if (!raw.headersSent) throw error;
    raw.end(form.failure(asStagecoachError(error)));
  } finally {
    clearInterval(heartbeats);
  }
  return undefined;
}
