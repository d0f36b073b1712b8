import { concatBytes } from '@noble/ciphers/utils.js';
import type { Bridge, BridgeMessage, CallOptions } from './bridge.ts';
import { messageOf, StagecoachError } from './errors.ts';
import {
  BRIDGE_CONTENT_TYPE,
  cipherOf,
  HELLO_HEADER,
  makeHello,
  openGreeting,
  ownerKeyOf,
  piecesOf,
  readMessage,
  TICKET_HEADER,
  type Greeting,
} from './owner-channel.ts';
import { pack, unpack } from './packing.ts';
import { MIB } from './sizes.ts';
import { onAbort } from './waiting.ts';
import { frozen, Watchdog } from './watchdog.ts';

const UPLOAD_PART_BYTES = 8 * MIB;

/** What a client knows the host by. */
export interface Keyring {
  key(): Uint8Array;
  /** Sees each greeting that has proved the key, and may refuse it by throwing. */
  accept?(greeting: Greeting): void;
}

interface SendOptions {
  readonly signal?: AbortSignal;
  readonly onSent?: (bytes: number) => void;
}

interface OwnerClient {
  readonly call: Bridge;
  /** Adds a file to the upload `id`, which `add` then takes as a source. */
  readonly sendFile: (id: string, name: string, file: Blob, options?: SendOptions) => Promise<void>;
}

/** The client of the host at `url`, for the holder of its owner's token. */
export function ownerClient(url: string, secret: string | Keyring): OwnerClient {
  const keys = typeof secret === 'string' ? { key: () => ownerKeyOf(secret) } : secret;
  let hasMetHost = false;

  // An unproved program's reply is never shown to the owner, who might follow its advice.
  const greet = async (signal: AbortSignal): Promise<Greeting> => {
    const key = keys.key();
    const hello = makeHello(key);
    const response = await post(`${url}/owner/hello`, { [HELLO_HEADER]: hello }, signal);
    await response.body?.cancel();
    const greeting = openGreeting(key, hello, response.headers.get(HELLO_HEADER) ?? '');
    if (greeting) {
      keys.accept?.(greeting);
      hasMetHost = true;
      return greeting;
    }
    throw new StagecoachError(
      response.status === 401 && !hasMetHost ? 'unauthorized' : 'host_unreachable',
      `The program at ${url} has not proved that it knows the owner's token, so nothing was sent to it.`,
      'Start Stagecoach again: another program may have its port, or it may be an older version.',
    );
  };

  const call = async (
    command: string,
    parameters: unknown,
    options: CallOptions = {},
  ): Promise<unknown> => {
    const ending = new AbortController();
    const { signal } = ending;
    const stopListening = onAbort(options.signal, () =>
      ending.abort(new StagecoachError('cancelled', 'The request was cancelled.', '')),
    );
    const watchdog = new Watchdog(() => ending.abort(frozen(`The host at ${url}`)));
    try {
      const { ticket, callKey } = await greet(signal);
      const body = concatBytes(
        ...piecesOf(pack(parameters), cipherOf(callKey, command, 'request')),
      );
      watchdog.heard();
      // Heartbeats come with the reply, and a large request may take long to send.
      watchdog.probe = () => greet(signal);
      const headers = { [TICKET_HEADER]: ticket, 'content-type': BRIDGE_CONTENT_TYPE };
      const response = await post(`${url}/owner/${command}`, headers, signal, body);
      watchdog.probe = undefined;
      watchdog.heard();
      if (response.status === 413) {
        const message = `The command "${command}" is larger than a host takes.`;
        throw new StagecoachError('invalid_request', message, 'See docs/limits.md.');
      }
      if (!response.ok || !response.body) throw new Error(`the status was ${response.status}`);
      const take = takerOf(response.body, () => watchdog.heard());
      const cipher = cipherOf(callKey, command, 'reply');
      for (;;) {
        const packed = await readMessage(take, cipher);
        if (packed.length === 0) continue;
        const message = unpack(packed) as BridgeMessage;
        if ('event' in message) options.onEvent?.(message.event);
        else if ('error' in message) throw StagecoachError.fromBody(message.error);
        else return message.result;
      }
    } catch (error) {
      signal.throwIfAborted();
      ending.abort();
      if (error instanceof StagecoachError) throw error;
      const message = `The host at ${url} does not answer: ${messageOf(error)}.`;
      throw new StagecoachError('host_unreachable', message, 'Check that it is still running.');
    } finally {
      watchdog.stop();
      stopListening();
    }
  };

  return {
    call: call as Bridge,
    async sendFile(id, name, file, { signal, onSent } = {}) {
      for (let offset = 0; offset === 0 || offset < file.size; offset += UPLOAD_PART_BYTES) {
        const data = await bytesIn(file.slice(offset, offset + UPLOAD_PART_BYTES), name);
        await call('upload', { id, name, size: file.size, offset, data }, { signal });
        onSent?.(offset + data.length);
      }
    },
  };
}

export function httpBridge(url: string, token: string): Bridge {
  return ownerClient(url, token).call;
}

function post(
  url: string,
  headers: Record<string, string>,
  signal: AbortSignal,
  body?: Uint8Array<ArrayBuffer>,
): Promise<Response> {
  return fetch(url, { method: 'POST', redirect: 'error', headers, signal, body });
}

/** Hands out a stream's bytes in the lengths that are asked for. */
function takerOf(
  body: ReadableStream<Uint8Array>,
  onChunk: () => void,
): (length: number) => Promise<Uint8Array> {
  const reader = body.getReader();
  let unread: Uint8Array = new Uint8Array();
  return async (length) => {
    const bytes = new Uint8Array(length);
    for (let filled = 0; filled < length;) {
      if (unread.length === 0) {
        const { value } = await reader.read();
        if (!value) throw new Error('the connection closed');
        onChunk();
        unread = value;
      }
      const piece = unread.subarray(0, length - filled);
      bytes.set(piece, filled);
      filled += piece.length;
      unread = unread.subarray(piece.length);
    }
    return bytes;
  };
}

async function bytesIn(part: Blob, name: string): Promise<Uint8Array> {
  try {
    return new Uint8Array(await part.arrayBuffer());
  } catch {
    const remedy = 'Check that the file is still there, and unchanged.';
    throw new StagecoachError('file_unreadable', `"${name}" could not be read.`, remedy);
  }
}
