import type { FastifyInstance } from 'fastify';
import { UPLOAD_PREFIX, type BridgeMessage, type Command } from '../../shared/bridge.ts';
import { asStagecoachError, messageOf, StagecoachError } from '../../shared/errors.ts';
import {
  BRIDGE_CONTENT_TYPE,
  BRIDGE_HEARTBEAT,
  encodeBridgeMessage,
} from '../../shared/http-bridge.ts';
import { JSON_LIMITS } from '../../shared/json-limits.ts';
import { unpack } from '../../shared/packing.ts';
import type { Host } from '../host.ts';
import { Upload } from '../models/upload.ts';
import { BODY_LIMITS } from './bodies.ts';
import { clientGone, startStream, write } from './streaming.ts';

const UPLOAD_SILENCE_MS = 60_000;

const HEARTBEAT_INTERVAL_MS = 30_000;

interface CommandRoute {
  Params: { command: Command };
}

function parametersIn(body: Uint8Array): unknown {
  try {
    return unpack(body, JSON_LIMITS.message.values);
  } catch (error) {
    const message = `The body can't be read as MessagePack: ${messageOf(error)}.`;
    throw new StagecoachError('invalid_request', message, 'See docs/limits.md.');
  }
}

/** The bridge over HTTP, for the command line and for the UI in a browser. */
export function ownerRoutes(app: FastifyInstance, host: Host): void {
  app.removeAllContentTypeParsers();
  app.addContentTypeParser(BRIDGE_CONTENT_TYPE, { parseAs: 'buffer' }, (_request, body, done) =>
    done(null, body),
  );
  app.addContentTypeParser('*', (_request, _body, done) => done(null));

  const limit = { bodyLimit: BODY_LIMITS.owner };
  app.post<CommandRoute>('/api/:command', limit, async ({ params, body }, reply) => {
    const send = (message: BridgeMessage): Promise<void> =>
      write(reply, encodeBridgeMessage(message));
    const signal = clientGone(reply);
    startStream(reply, BRIDGE_CONTENT_TYPE);
    const heartbeat = setInterval(() => reply.raw.write(BRIDGE_HEARTBEAT), HEARTBEAT_INTERVAL_MS);
    try {
      const parameters = body instanceof Uint8Array ? parametersIn(body) : undefined;
      const result = await host.call(params.command, parameters as never, {
        signal,
        onEvent(event) {
          // A reader that has fallen behind needs only the latest status or progress.
          if (event.type === 'text' || !reply.raw.writableNeedDrain)
            reply.raw.write(encodeBridgeMessage({ event }));
        },
      });
      await send({ result });
    } catch (error) {
      await send({ error: asStagecoachError(error).toBody() });
    } finally {
      clearInterval(heartbeat);
      reply.raw.end();
    }
  });

  app.put<{ Params: { id: string; '*': string } }>(
    '/api/uploads/:id/*',
    async ({ params, raw }) => {
      const upload = new Upload(host.home, params.id);
      raw.setTimeout(UPLOAD_SILENCE_MS, () => raw.destroy());
      const bytes = Number(raw.headers['content-length'] ?? 0);
      await upload.receive(params['*'], raw, bytes).catch(async (error: unknown) => {
        await upload.delete();
        throw error;
      });
      return { source: UPLOAD_PREFIX + params.id };
    },
  );
}
