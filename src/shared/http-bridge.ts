import type { Bridge, BridgeMessage } from './bridge.ts';
import { messageOf, StagecoachError } from './errors.ts';
import { pack, unpack } from './packing.ts';

export const BRIDGE_CONTENT_TYPE = 'application/vnd.msgpack';

/** A reply is a stream of these: a big-endian uint32, then that many bytes of MessagePack. */
export function encodeBridgeMessage(message: BridgeMessage): Uint8Array {
  const packed = pack(message);
  const bytes = new Uint8Array(4 + packed.length);
  new DataView(bytes.buffer).setUint32(0, packed.length);
  bytes.set(packed, 4);
  return bytes;
}

/** Sent while a command is silent, as clients give up on a quiet response after five minutes. */
export const BRIDGE_HEARTBEAT = new Uint8Array(4);

async function* readMessages(body: ReadableStream<Uint8Array>): AsyncGenerator<BridgeMessage> {
  const reader = body.getReader();
  let unread: Uint8Array = new Uint8Array();
  const take = async (length: number): Promise<Uint8Array> => {
    const bytes = new Uint8Array(length);
    for (let filled = 0; filled < length;) {
      if (unread.length === 0) {
        const { value } = await reader.read();
        if (!value) throw new Error('the connection closed');
        unread = value;
      }
      const piece = unread.subarray(0, length - filled);
      bytes.set(piece, filled);
      filled += piece.length;
      unread = unread.subarray(piece.length);
    }
    return bytes;
  };
  for (;;) {
    const length = new DataView((await take(4)).buffer).getUint32(0);
    if (length > 0) yield unpack(await take(length)) as BridgeMessage;
  }
}

/** The bridge to the host at `url`, for the holder of its owner's token. */
export function httpBridge(url: string, token: string): Bridge {
  return async (command, parameters, { signal, onEvent } = {}) => {
    try {
      const response = await fetch(`${url}/api/${command}`, {
        method: 'POST',
        headers: { authorization: `Bearer ${token}`, 'content-type': BRIDGE_CONTENT_TYPE },
        body: pack(parameters) as Uint8Array<ArrayBuffer>,
        signal,
      });
      if (!response.ok || !response.body) {
        throw StagecoachError.fromBody(((await response.json()) as { error: unknown }).error);
      }
      for await (const message of readMessages(response.body)) {
        if ('event' in message) onEvent?.(message.event);
        else if ('error' in message) throw StagecoachError.fromBody(message.error);
        else return message.result as never;
      }
      throw new Error('its reply had no end');
    } catch (error) {
      if (error instanceof StagecoachError) throw error;
      if (signal?.aborted) throw new StagecoachError('cancelled', 'The request was cancelled.', '');
      const message = `The host at ${url} does not answer: ${messageOf(error)}.`;
      throw new StagecoachError('host_unreachable', message, 'Check that it is still running.');
    }
  };
}
