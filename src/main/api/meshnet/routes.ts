import type { FastifyInstance } from 'fastify';
import type { Host } from '../../host.ts';
import type { Intake } from '../intake.ts';
import { downloadRoute } from './download.ts';
import { forwardRoute } from './forward.ts';
import { stepRoute } from './infer.ts';

/** Meshnet's routes. They answer 404 while the host has no shard. */
export async function meshnetRoutes(
  app: FastifyInstance,
  host: Host,
  intake: Intake,
): Promise<void> {
  downloadRoute(app, host);
  stepRoute(app, host);
  // In a scope of its own, because it takes bytes and not JSON.
  await app.register((scope, _options, done) => {
    forwardRoute(scope, host, intake);
    done();
  });
}
