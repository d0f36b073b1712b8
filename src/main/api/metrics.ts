import type { FastifyInstance } from 'fastify';
import {
  Counter,
  exponentialBuckets,
  Gauge,
  Histogram,
  Registry,
  type LabelValues,
} from 'prom-client';
import { z } from 'zod';
import { sum } from '../../shared/lists.ts';
import type { StageStatus } from '../../shared/status.ts';
import type { Host } from '../host.ts';
import type { Profiler } from '../host/profiler.ts';
import { documented } from './openapi.ts';

/** The status for a client that left before the answer ended. Dashboards know it from nginx. */
const CLIENT_LEFT = '499';

/** From 5 ms to 164 s. */
const SECONDS_BUCKETS = exponentialBuckets(0.005, 2, 16);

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
      // The label is the route's pattern, not the path, so that clients can't make up labels.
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

type Metric = Counter | Gauge;
type Sample = readonly [labels: LabelValues<string>, value: number];

const STAGE_LABELS = ['model', 'stage', 'device', 'peer', 'lent'];

/** Figures that the host keeps anyway, read at each scrape. A name that ends in _total is a counter. */
function readings(host: Host, traffic: Traffic): Metric[] {
  const reading = (
    name: string,
    help: string,
    labelNames: string[],
    read: () => Sample[],
  ): Metric => {
    const options = {
      ...{ name: `stagecoach_${name}`, help, labelNames, registers: [] },
      collect(): void {
        metric.reset();
        // Added up, because the variants of a stage have the same labels.
        for (const [labels, value] of read()) metric.inc(labels, value);
      },
    };
    const metric = name.endsWith('_total') ? new Counter(options) : new Gauge(options);
    return metric;
  };
  const single = (name: string, help: string, read: () => number): Metric =>
    reading(name, help, [], () => [[{}, read()]]);
  const ofStages = (name: string, help: string, read: (stage: StageStatus) => number): Metric =>
    reading(`stage_${name}`, help, STAGE_LABELS, () =>
      stagesOf(host).map((stage) => [labelsOf(stage), read(stage)]),
    );
  const { engine, ledger, network, lending, shard } = host;
  return [
    single('requests_active', 'POST requests that run or wait', () => traffic.active),
    single(
      'requests_waiting',
      'Generations and tasks in the queue',
      () => engine.waiting + host.tasks.waiting,
    ),
    single('memory_reserved_bytes', 'Reserved for workers', () => ledger.reservedBytes),
    single('memory_free_bytes', 'What the limit leaves for more', () => ledger.freeBytes),
    single('contributing', '1 while this host lends', () => Number(lending.verdict().lends)),
    single('shard_sessions', 'Sessions of /forward', () => shard.loaded?.sessionCount ?? 0),
    reading('peers', 'Other members of the network', ['state'], () =>
      ['offline', 'joining', 'online'].map((state) => [
        { state },
        network.peers().filter((peer) => peer.state === state).length,
      ]),
    ),
    ofStages('runs_total', 'Runs since the stage was loaded', ({ runs }) => runs),
    ofStages('run_seconds_total', 'The time that they took', (stage) => stage.total_run_s),
    ofStages('active_sequences', 'Slots in use', (stage) => stage.active_sequences),
    ofStages('rss_bytes', "Its worker's resident memory", (stage) => stage.rss_bytes),
  ];
}

/** This host's workers, and those that peers run for it. */
function stagesOf({ stages, routes }: Host): StageStatus[] {
  const onPeers = routes.status().flatMap((route) => route.stages.filter(({ peer }) => peer));
  return [...stages.list().map((stage) => stage.status()), ...onPeers];
}

function labelsOf({ model, name, device, peer, lent, role }: StageStatus): LabelValues<string> {
  // A prefill stage may have the same layers and device as another.
  const stage = role === 'prefill' ? `${name} (prefill)` : name;
  return { model, stage, device, peer: peer?.name ?? '', lent: String(lent) };
}

function measureGenerations({ generator }: Host, registry: Registry): void {
  const common = { labelNames: ['model'], registers: [registry] };
  const timed = { ...common, buckets: SECONDS_BUCKETS };
  const counter = (name: string, help: string): Counter =>
    new Counter({ ...common, name: `stagecoach_${name}_total`, help });
  const histogram = (name: string, help: string): Histogram =>
    new Histogram({ ...timed, name: `stagecoach_${name}_seconds`, help });
  const prompts = counter('prompt_tokens', 'In the prompts of finished generations');
  const cached = counter('cached_tokens', 'Of those, found in the prefix cache');
  const generated = counter('generated_tokens', 'In their answers');
  const drafted = counter('guessed_tokens', 'Drafted for speculative decoding');
  const accepted = counter('accepted_tokens', 'Of those, right');
  const first = histogram('time_to_first_token', 'With any waiting and loading');
  const pace = histogram('time_per_output_token', "A generation's mean, after its first token");
  generator.events.on('finished', (generation) => {
    const { model, choices, tokens_per_s: rate } = generation;
    prompts.inc({ model }, generation.prompt_tokens);
    generated.inc({ model }, sum(choices.map(({ ids }) => ids.length)));
    cached.inc({ model }, generation.cached_tokens);
    drafted.inc({ model }, generation.guessed_tokens);
    accepted.inc({ model }, generation.accepted_tokens);
    first.observe({ model }, generation.ttft_ms / 1000);
    if (rate) pace.observe({ model }, 1 / rate);
  });
}

export function metricsRoute(app: FastifyInstance, host: Host, traffic: Traffic): void {
  const registry = new Registry();
  for (const metric of [traffic.requests, traffic.seconds, ...readings(host, traffic)])
    registry.registerMetric(metric);
  measureGenerations(host, registry);
  const content = { 'text/plain': z.unknown() };
  const options = documented("Metrics in Prometheus' format", { reply: content });
  app.get('/metrics', options, async (_request, reply) => {
    await Promise.all(host.stages.list().map((stage) => stage.refresh()));
    return reply.type(registry.contentType).send(await registry.metrics());
  });
}
