// The owner's routes: the bridge over HTTP, for the command line and for the UI in a browser.
import { randomBytes, randomUUID } from 'node:crypto';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { FastifyInstance, FastifyReply, FastifyRequest } from 'fastify';
import { LRUCache } from 'lru-cache';
import type { BridgeEvent, BridgeMessage, Command } from '../../shared/bridge.ts';
import { asStagecoachError, messageOf } from '../../shared/errors.ts';
import { JSON_LIMITS } from '../../shared/json-limits.ts';
import {
  BRIDGE_CONTENT_TYPE,
  cipherOf,
  HELLO_HEADER,
  isHelloOf,
  KEY_BYTES,
  NO_CIPHER,
  ownerKeyOf,
  piecesOf,
  readMessage,
  sealGreeting,
  TICKET_HEADER,
  type Cipher,
} from '../../shared/owner-channel.ts';
import { pack, unpack } from '../../shared/packing.ts';
import { HEARTBEAT_MS } from '../../shared/watchdog.ts';
import type { Host } from '../host.ts';
import { checkAccess, notOwner, type AccessRules } from './access.ts';
import { BODY_LIMITS, bytesOfBody, invalid, takeBytes } from './bodies.ts';
import { clientGone, startStream, write } from './responses.ts';
import { Uploads } from './uploads.ts';

/** A ticket is used at once or never, so the oldest can be forgotten. */
const MOST_OPEN_TICKETS = 4096;

/** The host's side of the owner's channel: each hello gets a ticket, which admits one call. */
class Tickets {
  private readonly ownerKey: Uint8Array;
  private readonly runKey = randomBytes(KEY_BYTES);
  private readonly callKeys = new LRUCache<string, Uint8Array>({ max: MOST_OPEN_TICKETS });

  constructor(ownerToken: string) {
    this.ownerKey = ownerKeyOf(ownerToken);
  }

  /** The answer to a hello. A stranger gets none, and so learns nothing about the token. */
  greet(hello: string, port: number): string | undefined {
    const { ownerKey, runKey } = this;
    const key = [ownerKey, runKey].find((candidate) => isHelloOf(candidate, hello));
    if (!key) return undefined;
    const ticket = randomUUID();
    const callKey = randomBytes(KEY_BYTES);
    this.callKeys.set(ticket, callKey);
    return sealGreeting(key, hello, { ticket, callKey, ownerKey, runKey, port });
  }

  /** The key of a ticket's call, the first time that it is asked for. */
  redeem(ticket: string): Uint8Array | undefined {
    const key = this.callKeys.peek(ticket);
    this.callKeys.delete(ticket);
    return key;
  }
}

export function ownerRoutes(app: FastifyInstance, host: Host, rules: AccessRules): void {
  const tickets = new Tickets(rules.ownerToken);
  const uploads = new Uploads(host.home);
  const callKeys = new WeakMap<FastifyRequest, Uint8Array>();
  app.addHook('onClose', () => uploads.close());
  takeBytes(app, BODY_LIMITS.owner);

  // Both routes decide on a request's headers, so that no stranger's body is read.
  const greet = async ({ headers, socket }: FastifyRequest, reply: FastifyReply): Promise<void> => {
    const greeting = tickets.greet(String(headers[HELLO_HEADER]), socket.localPort ?? 0);
    if (greeting === undefined) throw notOwner();
    await reply.code(204).header(HELLO_HEADER, greeting).send();
  };
  const admit = (request: FastifyRequest, _reply: FastifyReply, done: () => void): void => {
    const key = tickets.redeem(String(request.headers[TICKET_HEADER]));
    if (key) callKeys.set(request, key);
    else checkAccess(rules, 'owner', request.headers);
    done();
  };

  app.post('/owner/hello', { onRequest: greet }, () => undefined);
  app.post('/owner/:command', { onRequest: admit }, (request, reply) => {
    const { command } = request.params as { command: Command | 'upload' };
    const key = callKeys.get(request);
    const signal = clientGone(reply);
    return answer(reply, key ? cipherOf(key, command, 'reply') : NO_CIPHER, async (onEvent) => {
      const cipher = key && cipherOf(key, command, 'request');
      const parameters = await parametersIn(bytesOfBody(request), cipher);
      if (command === 'upload') return uploads.take(parameters);
      return host.call(command, parameters as never, { signal, onEvent });
    });
  });
}

async function parametersIn(body: Uint8Array, cipher: Cipher | undefined): Promise<unknown> {
  let offset = 0;
  const take = (bytes: number): Promise<Uint8Array> =>
    nextTurn(body.subarray(offset, (offset += bytes)));
  try {
    return unpack(cipher ? await readMessage(take, cipher) : body, JSON_LIMITS.message.values);
  } catch (error) {
    const message = `The body can't be read as MessagePack: ${messageOf(error)}.`;
    throw invalid(message, 'See docs/limits.md.');
  }
}

/** Streams a call's events and heartbeats, and then its result or error. */
async function answer(
  reply: FastifyReply,
  cipher: Cipher,
  work: (onEvent: (event: BridgeEvent) => void) => Promise<unknown>,
): Promise<void> {
  let isWorking = true;
  const sendMeanwhile = (message: Uint8Array): void => {
    if (isWorking) reply.raw.write(Buffer.concat([...piecesOf(message, cipher)]));
  };
  startStream(reply, BRIDGE_CONTENT_TYPE);
  const heartbeat = setInterval(() => sendMeanwhile(new Uint8Array()), HEARTBEAT_MS);
  const last = await work((event) => {
    // A reader that has fallen behind needs only the latest status or progress.
    if (event.type === 'text' || !reply.raw.writableNeedDrain) sendMeanwhile(pack({ event }));
  })
    .then((result) => pack({ result } satisfies BridgeMessage))
    .catch((error: unknown) => pack({ error: asStagecoachError(error).toBody() }));
  isWorking = false;
  clearInterval(heartbeat);
  for (const piece of piecesOf(last, cipher)) await write(reply, piece);
  reply.raw.end();
}
