import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import type { Host } from '../host.ts';
import { BODY_LIMITS, takeBytes } from './bodies.ts';

export const profileStartedSchema = z.object({ status: z.literal('ok') });
export const profileStoppedSchema = profileStartedSchema.extend({
  trace_path: z.string().describe("A Chrome trace, on the server's disk"),
});

export function profileRoutes(app: FastifyInstance, { profiler }: Host): void {
  // Benchmark tools send a whole generation request here, or nothing.
  takeBytes(app, BODY_LIMITS.json);
  app.post('/start_profile', (): z.infer<typeof profileStartedSchema> => {
    profiler.start();
    return { status: 'ok' };
  });
  app.post('/stop_profile', async (): Promise<z.infer<typeof profileStoppedSchema>> => {
    return { status: 'ok', trace_path: await profiler.stop() };
  });
}
