// A batch's items go through the same tasks and API routes as any request, and none of those knows of
// batches. What placement must know of them therefore travels beside the calls, in Node's async context.
import { AsyncLocalStorage } from 'node:async_hooks';
import type { Route } from './route.ts';

/** What holds for all that one group of a batch's items runs. */
export interface BatchContext {
  /** If false, nothing of it goes to a peer, even where the model's other requests do. */
  readonly isShared: boolean;
  /** False for a second try, which only the main route makes. */
  readonly usesReplicas: boolean;
  readonly signal: AbortSignal;
  /** How long the batch will still take. Infinity while that is unknown. */
  readonly msLeft: () => number;
  /** Gets the replicas of each model that is used, which say how much can run at once. */
  readonly crews: Set<{ readonly width: number }>;
  /** Called whenever something of it begins on a route. */
  readonly onRoute: (route: Route) => void;
}

const storage = new AsyncLocalStorage<BatchContext>();
let users = 0;

export async function inBatch<Result>(
  context: BatchContext,
  work: () => Promise<Result>,
): Promise<Result> {
  users += 1;
  try {
    return await storage.run(context, work);
  } finally {
    // On Node 20, every promise of the process is slower for as long as the storage is enabled.
    if (--users === 0) storage.disable();
  }
}

export function currentBatch(): BatchContext | undefined {
  return storage.getStore();
}
