import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { SPEECH_FORMATS, SPEECH_TYPES } from '../../../shared/speech.ts';
import type { Host } from '../../host.ts';
import { speak, SPEECH, speechParametersSchema, speechTextSchema } from '../../tasks/speech.ts';
import { refuseUnserved } from '../../tasks/text/unserved.ts';
import { parseRequest } from '../bodies.ts';
import { documented } from '../openapi.ts';
import { clientGone, startStream, write } from '../responses.ts';

/** OpenAI's own names, which many programs can't change. They mean the one such model that is stored. */
const USUAL_NAME = /^(tts-1(-hd)?|gpt-4o-mini-tts)$/;
const UNSERVED = { instructions: [], stream_format: ['audio'] };

const requestSchema = z.object({
  model: z.string().nullish(),
  input: speechTextSchema,
  voice: z.union([z.string().max(200), z.object({ id: z.string().max(200) })]).nullish(),
  speed: speechParametersSchema.shape.speed.unwrap().nullish(),
  response_format: z.enum(SPEECH_FORMATS).nullish(),
});

export function speechRoutes(app: FastifyInstance, host: Host): void {
  const schemas = { body: requestSchema, reply: { 'audio/*': z.unknown() } };
  app.post('/v1/audio/speech', documented('Reads a text aloud', schemas), ({ body }, reply) =>
    host.track(clientGone(reply), async (signal) => {
      refuseUnserved(body, UNSERVED);
      const {
        model,
        input,
        voice,
        speed,
        response_format: format,
      } = parseRequest(requestSchema, body);
      const parameters = {
        voice: voice instanceof Object ? voice.id : (voice ?? undefined),
        speed: speed ?? 1,
        format: format ?? 'mp3',
      };
      // The reply begins with its first bytes, so that an error before them still has its status.
      const send = async (bytes: Uint8Array): Promise<void> => {
        if (bytes.length === 0) return;
        if (!reply.sent) startStream(reply, SPEECH_TYPES[parameters.format]);
        await write(reply, bytes);
      };
      const name = !model || (USUAL_NAME.test(model) && !host.store.has(model)) ? undefined : model;
      try {
        await host.tasks.withModel(SPEECH, name, { signal }, (job) =>
          speak(job, input, parameters, send),
        );
        reply.raw.end();
      } catch (error) {
        if (!reply.sent) throw error;
        // A sound file has no place for an error. A broken connection keeps it from passing as whole.
        reply.raw.destroy();
      }
    }),
  );
}
