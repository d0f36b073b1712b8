import type { Tensor } from '../../shared/tensor.ts';
import { onAbort } from '../../shared/waiting.ts';
import type { Pointer, Runtime } from './library.ts';
import { readValue, takePort, Value, type Port } from './values.ts';

/** A buffer that outlives a run, in this process's memory or in a device's. */
export type Held = Tensor | { readonly name: string; readonly pointer: Pointer };

/** The state that a run reads, and the state that it overwrites. */
export interface Bound {
  readonly reads: readonly Held[];
  readonly writes: readonly Held[];
}

interface RunOptions extends Partial<Bound> {
  /** An output that is not copied, and so is good only until the next run. */
  readonly borrowed?: string | null;
  /** Whether to run on this thread, where it can't be cancelled. */
  readonly isBrief?: boolean;
  /** The outputs to return, if not all that aren't bound. */
  readonly wanted?: readonly string[];
  /** In a session that captures: the recording to replay. The first run with a number makes it. */
  readonly recording?: number;
}

/** One loaded graph. Runs must take turns. */
export class Session {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  private readonly runOptions: Pointer;
  /** The runtime's view of each buffer that has been bound, made once for its past and its present name. */
  private readonly views = new Map<Tensor['data'], Value>();
  private lent: Pointer = 0n;

  constructor(
    readonly runtime: Runtime,
    readonly pointer: Pointer,
    private readonly captures = false,
  ) {
    this.inputs = this.ports('Input');
    this.outputs = this.ports('Output');
    this.runOptions = runtime.get('CreateRunOptions');
  }

  /** Resolves with every output but the bound ones, in the graph's order. */
  async run(
    inputs: readonly Tensor[],
    signal?: AbortSignal,
    { reads = [], writes = [], borrowed, isBrief = false, ...options }: RunOptions = {},
  ): Promise<Tensor[]> {
    const { runtime, runOptions } = this;
    const written = new Set(writes.map(({ name }) => name));
    const wanted =
      options.wanted ?? this.outputs.map(({ name }) => name).filter((name) => !written.has(name));
    const results = BigUint64Array.from([...wanted.map(() => 0n), ...this.pointersOf(writes)]);
    const values: Value[] = [];
    this.takeBack();
    runtime.call('RunOptionsUnsetTerminate', runOptions);
    if (this.captures)
      runtime.call('AddRunConfigEntry', runOptions, 'gpu_graph_id', `${options.recording ?? -1}`);
    const stopListening = onAbort(isBrief ? undefined : signal, () =>
      runtime.call('RunOptionsSetTerminate', runOptions),
    );
    try {
      for (const input of inputs) values.push(new Value(runtime, input));
      const parameters = [
        this.pointer,
        runOptions,
        [...inputs, ...reads].map(({ name }) => name),
        BigUint64Array.from([...values.map(({ pointer }) => pointer), ...this.pointersOf(reads)]),
        inputs.length + reads.length,
        [...wanted, ...written],
        results.length,
        results,
      ];
      if (isBrief) runtime.call('Run', ...parameters);
      else await runtime.callAsync('Run', ...parameters);
      return wanted.map((name, index) => {
        const value = results[index] ?? 0n;
        if (name === borrowed) this.lent = value;
        const tensor = readValue(runtime, name, value);
        return name === borrowed ? tensor : { ...tensor, data: tensor.data.slice() };
      });
    } catch (error) {
      signal?.throwIfAborted();
      throw error;
    } finally {
      stopListening();
      for (const value of values) value.release();
      for (const result of results.subarray(0, wanted.length))
        if (result !== this.lent) runtime.call('ReleaseValue', result);
    }
  }

  release(): void {
    this.takeBack();
    for (const view of this.views.values()) view.release();
    this.runtime.call('ReleaseRunOptions', this.runOptions);
    this.runtime.call('ReleaseSession', this.pointer);
  }

  private pointersOf(buffers: readonly Held[]): Pointer[] {
    return buffers.map((held) => {
      if ('pointer' in held) return held.pointer;
      const view = this.views.get(held.data) ?? new Value(this.runtime, held);
      this.views.set(held.data, view);
      return view.pointer;
    });
  }

  private takeBack(): void {
    if (this.lent) this.runtime.call('ReleaseValue', this.lent);
    this.lent = 0n;
  }

  private ports(side: 'Input' | 'Output'): Port[] {
    const { runtime, pointer } = this;
    const length = Number(runtime.get(`SessionGet${side}Count`, pointer));
    return Array.from({ length }, (_, index) => {
      const name = runtime.getAllocatedString(`SessionGet${side}Name`, pointer, index);
      return takePort(runtime, name, runtime.get(`SessionGet${side}TypeInfo`, pointer, index));
    });
  }
}
