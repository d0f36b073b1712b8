// Gets an outcome for each item of a group, and tells an item's own fault from that of the host.
import { asStagecoachError, StagecoachError, type ErrorCode } from '../../shared/errors.ts';
import { at, greatest } from '../../shared/lists.ts';
import type { Progress } from '../../shared/status.ts';
import { Changes, SerialQueue } from '../../shared/waiting.ts';
import { inBatch, type BatchContext } from '../placement/batch-context.ts';
import type { Item } from './items.ts';
import type { Tally, Visit } from './tally.ts';

/** An item that ends a worker takes the others on that worker along. So after these, each is tried alone. */
const CONTAGIOUS: readonly ErrorCode[] = [
  'worker_failed',
  'device_lost',
  'budget_exceeds_device',
  'text_program_failed',
  'run_too_long',
];
/** No item causes these, and the next item would fail too. */
const OF_THE_HOST: readonly ErrorCode[] = [
  'model_not_found',
  'file_damaged',
  'disk_full',
  'download_failed',
  'no_route',
  'no_runnable_device',
  'execution_provider_declined_graph',
  'numeric_gate_failed',
  'stage_closed',
  'lease_refused',
  'peer_failed',
  'spot_check_failed',
  'cancelled',
];

export interface WorkOptions {
  readonly signal: AbortSignal;
  readonly onProgress: (progress: Progress) => void;
  readonly note: (text: string) => void;
}

/** What a batch does. */
export interface Work {
  items(): AsyncIterable<Item>;
  /** Whether the item can go in one call with others of which this holds. */
  isSmall(item: Item): boolean;
  /** Gives a result for each item, or throws if any fails. */
  run(items: readonly Item[], options: WorkOptions): Promise<unknown[]>;
  /** Of calls of `run`, if each holds much memory while it waits for a route. */
  readonly mostAtOnce?: number;
  /** Set if each item may name another model, so that no failure says anything of the next item. */
  readonly neverStops?: boolean;
  /** Called when the batch has ended or was cancelled, with its output. */
  finish?(output: string): Promise<void>;
}

/** An item's failure whose line has more fields than `error`. */
export class ItemError extends StagecoachError {
  constructor(
    code: ErrorCode,
    message: string,
    readonly fields: object,
  ) {
    super(code, message, '');
  }
}

export type Outcome = { readonly result: unknown } | { readonly error: object };

/** What one group has met with. */
export interface Trace {
  /** The number of its first item, from 1. */
  readonly first: number;
  /** The ids of the peers that worked on it. */
  readonly peers: Set<string>;
}

export interface AttemptsParts extends Pick<WorkOptions, 'signal' | 'onProgress'> {
  readonly work: Work;
  readonly tally: Tally;
  readonly isShared: boolean;
}

export class Attempts {
  private readonly crews: BatchContext['crews'] = new Set();
  private readonly changes = new Changes();
  private readonly loners = new SerialQueue();
  private running = 0;
  private waitingAlone = 0;

  constructor(private readonly parts: AttemptsParts) {}

  /** How many jobs the routes of the batch's model take at once. */
  get width(): number {
    for (const crew of this.crews) if (crew.width === 0) this.crews.delete(crew);
    return greatest([0, ...[...this.crews].map(({ width }) => width)]);
  }

  /** Throws if the batch can't go on. */
  async outcomes(items: readonly Item[], trace: Trace): Promise<Outcome[]> {
    const { signal, work } = this.parts;
    const visits: Visit[] = [];
    const isOfHost = ({ code }: StagecoachError): boolean =>
      code === 'storage_full' || (!work.neverStops && OF_THE_HOST.includes(code));
    let error: StagecoachError;
    try {
      return await this.amongOthers(() => this.attempt(items, trace, visits, true));
    } catch (thrown) {
      signal.throwIfAborted();
      error = asStagecoachError(thrown);
    }
    if (isOfHost(error)) throw error;
    if (items.length > 1) {
      const half = items.length >> 1;
      const earlier = await this.outcomes(items.slice(0, half), trace);
      const later = await this.outcomes(items.slice(half), { ...trace, first: trace.first + half });
      return [...earlier, ...later];
    }
    const isContagious = CONTAGIOUS.includes(error.code);
    // What a task can't read may have come from a replica.
    if (isContagious || visits.some(({ route }) => route.isReplica)) {
      visits.length = 0;
      const again = (): Promise<Outcome[]> => this.attempt(items, trace, visits, false);
      try {
        return await (isContagious ? this.alone(again) : this.amongOthers(again));
      } catch (thrown) {
        signal.throwIfAborted();
        error = asStagecoachError(thrown);
      }
    }
    const hasLoaded = visits.some(({ route }) => route.stages.every(({ isLoaded }) => isLoaded));
    const failedToLoad =
      CONTAGIOUS.includes(error.code) && error.code !== 'text_program_failed' && !hasLoaded;
    if (isOfHost(error) || (failedToLoad && !work.neverStops)) throw error;
    this.parts.tally.add(1, []);
    this.parts.tally.failed += 1;
    const { code, message, remedy } = error;
    return [{ error: { code, message, remedy }, ...(error instanceof ItemError && error.fields) }];
  }

  private async attempt(
    items: readonly Item[],
    { first, peers }: Trace,
    visits: Visit[],
    usesReplicas: boolean,
  ): Promise<Outcome[]> {
    const { work, tally, isShared, signal, onProgress } = this.parts;
    const { content } = at(items, 0);
    if (content.kind === 'fault') throw content.error;
    const context: BatchContext = {
      ...{ isShared, usesReplicas, signal },
      crews: this.crews,
      msLeft: () => tally.msLeft,
      onRoute(route) {
        visits.push({ route, atMs: performance.now() });
        for (const { peer } of route.stages) if (peer) peers.add(peer.id);
      },
    };
    const place =
      items.length > 1 ? `Items ${first} to ${first + items.length - 1}` : `Item ${first}`;
    const note = (text: string): void => tally.note(`${place}: ${text}`);
    const results = await inBatch(context, () => work.run(items, { signal, onProgress, note }));
    tally.add(items.length, visits);
    return results.map((result) => ({ result }));
  }

  private async amongOthers<Value>(work: () => Promise<Value>): Promise<Value> {
    const { changes } = this;
    while (this.waitingAlone > 0)
      await changes.until(() => this.waitingAlone === 0, Infinity, this.parts.signal);
    this.running += 1;
    try {
      return await work();
    } finally {
      this.running -= 1;
      changes.notify();
    }
  }

  private async alone<Value>(work: () => Promise<Value>): Promise<Value> {
    const { changes } = this;
    this.waitingAlone += 1;
    try {
      await changes.until(() => this.running === 0, Infinity, this.parts.signal);
      return await this.loners.run(work);
    } finally {
      this.waitingAlone -= 1;
      changes.notify();
    }
  }
}
