/** Settles like `promise`, or rejects as soon as `signal` aborts. The work itself goes on. */
export function unlessAborted<Value>(
  promise: Promise<Value>,
  signal?: AbortSignal,
): Promise<Value> {
  if (!signal) return promise;
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(signal.reason as Error);
    if (signal.aborted) abort();
    signal.addEventListener('abort', abort, { once: true });
    void promise.then(resolve, reject).finally(() => signal.removeEventListener('abort', abort));
  });
}

/** Whether `promise` settles, either way, within `timeoutMs`. */
export function settlesWithin(promise: Promise<unknown>, timeoutMs: number): Promise<boolean> {
  return new Promise((resolve) => {
    const timer = setTimeout(() => resolve(false), timeoutMs);
    const settled = (): void => {
      clearTimeout(timer);
      resolve(true);
    };
    promise.then(settled, settled);
  });
}

/** Calls `listener` once when `signal` aborts, or now if it has. Returns how to stop listening. */
export function onAbort(signal: AbortSignal | undefined, listener: () => void): () => void {
  if (signal?.aborted) listener();
  else signal?.addEventListener('abort', listener, { once: true });
  return () => signal?.removeEventListener('abort', listener);
}

/** For a rejection that is reported by other means, or that nobody is left to hear. */
export function ignore(): undefined {
  return undefined;
}

/** Runs tasks one at a time, in the order given. */
export class SerialQueue {
  private tail: Promise<unknown> = Promise.resolve();

  run<Value>(task: () => Value | Promise<Value>): Promise<Value> {
    const result = this.tail.then(task);
    this.tail = result.then(ignore, ignore);
    return result;
  }
}

/** Lets tasks wait for a condition without polling. Whoever may have changed it calls `notify`. */
export class Changes {
  /** How often `notify` has been called. */
  count = 0;
  private readonly checks = new Set<() => void>();

  notify(): void {
    this.count += 1;
    for (const check of this.checks) check();
  }

  /** Resolves with true as soon as `isMet`, or with false after `timeoutMs`. Rejects if `signal` aborts. */
  until(isMet: () => boolean, timeoutMs = Infinity, signal?: AbortSignal): Promise<boolean> {
    if (signal?.aborted) return Promise.reject(signal.reason as Error);
    if (isMet()) return Promise.resolve(true);
    return new Promise((resolve, reject) => {
      const settle = (isInTime: boolean): void => {
        this.checks.delete(check);
        clearTimeout(timer);
        stopListening();
        if (signal?.aborted) reject(signal.reason as Error);
        else resolve(isInTime);
      };
      const check = (): void => (isMet() ? settle(true) : undefined);
      const timer = timeoutMs < Infinity ? setTimeout(settle, timeoutMs, false) : undefined;
      const stopListening = onAbort(signal, () => settle(false));
      this.checks.add(check);
    });
  }
}

/**
 * Maps items in order, with up to `width` under way at once. So one input is prepared while another
 * runs, and the prepared ones don't pile up. None is begun after one has failed.
 */
export async function mapAhead<Item, Value>(
  items: readonly Item[],
  width: number,
  work: (item: Item, index: number) => Promise<Value>,
): Promise<Value[]> {
  const values: Value[] = [];
  // The lanes share one generator, and a lane that throws closes it for all.
  const entries = (function* () {
    yield* items.entries();
  })();
  const lane = async (): Promise<void> => {
    for (const [index, item] of entries) values[index] = await work(item, index);
  };
  await Promise.all(Array.from({ length: Math.min(width, items.length) }, lane));
  return values;
}
