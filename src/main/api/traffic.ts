import type { FastifyInstance } from 'fastify';
import { Counter, exponentialBuckets, Histogram } from 'prom-client';
import type { Profiler } from '../host/profiler.ts';

/** What nginx logs, and dashboards know, for a client that left before its answer's end. */
const CLIENT_LEFT = '499';

/** From 5 ms to 164 s. */
export const SECONDS_BUCKETS = exponentialBuckets(0.005, 2, 16);

/** Counts and times the requests of clients. */
export class Traffic {
  /** The POST requests that are being answered now: those that ask for work. */
  active = 0;
  readonly requests = new Counter({
    name: 'stagecoach_http_requests_total',
    help: 'Requests that have ended; status 499 is a client that left',
    labelNames: ['route', 'status'],
    registers: [],
  });
  readonly seconds = new Histogram({
    name: 'stagecoach_http_request_duration_seconds',
    help: "From a POST request's arrival to its answer's end",
    labelNames: ['route'],
    buckets: SECONDS_BUCKETS,
    registers: [],
  });

  constructor(private readonly profiler: Profiler) {}

  watch(scope: FastifyInstance): void {
    scope.addHook('onRequest', ({ method, routeOptions }, { raw }, done) => {
      // The pattern and not the path, so that clients can't make up labels.
      const route = routeOptions.url ?? '';
      const isWork = method === 'POST';
      const startMs = performance.now();
      if (isWork) this.active += 1;
      // Fastify's onResponse misses a client that leaves.
      raw.once('close', () => {
        const endMs = performance.now();
        const status = raw.writableEnded ? String(raw.statusCode) : CLIENT_LEFT;
        this.requests.inc({ route, status });
        if (!isWork) return;
        this.active -= 1;
        this.seconds.observe({ route }, (endMs - startMs) / 1000);
        this.profiler.noteRequest({ name: `POST ${route}`, status, startMs, endMs });
      });
      done();
    });
  }
}
