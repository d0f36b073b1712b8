import type { Tensor } from '../../shared/tensor.ts';
import { onAbort } from '../../shared/waiting.ts';
import type { Pointer, Runtime } from './library.ts';
import { readValue, takePort, Value, type Port } from './values.ts';

/** Values that outlive a run, such as a cache: those that it reads, and those that it overwrites. */
export interface Bound {
  readonly inputs: ReadonlyMap<string, { readonly pointer: Pointer }>;
  readonly outputs: ReadonlyMap<string, { readonly pointer: Pointer }>;
  /** An output that is not copied, and so is good only until the next run. */
  readonly borrowed?: string | null;
}

const NOTHING_BOUND: Bound = { inputs: new Map(), outputs: new Map() };

/** One loaded graph. Runs must take turns. */
export class Session {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  private readonly runOptions: Pointer;
  private lent: Pointer = 0n;

  constructor(
    readonly runtime: Runtime,
    readonly pointer: Pointer,
  ) {
    this.inputs = this.ports('Input');
    this.outputs = this.ports('Output');
    this.runOptions = runtime.get('CreateRunOptions');
  }

  /** Resolves with every output but the bound ones, in the graph's order. A brief run can't be cancelled. */
  async run(
    inputs: readonly Tensor[],
    signal?: AbortSignal,
    bound: Bound = NOTHING_BOUND,
    isBrief = false,
  ): Promise<Tensor[]> {
    const { runtime, runOptions } = this;
    const pointersOf = (values: Iterable<{ pointer: Pointer }>): Pointer[] =>
      [...values].map(({ pointer }) => pointer);
    const wanted = this.outputs.map(({ name }) => name).filter((name) => !bound.outputs.has(name));
    const results = BigUint64Array.from([
      ...wanted.map(() => 0n),
      ...pointersOf(bound.outputs.values()),
    ]);
    const values: Value[] = [];
    this.takeBack();
    runtime.call('RunOptionsUnsetTerminate', runOptions);
    const stopListening = onAbort(isBrief ? undefined : signal, () =>
      runtime.call('RunOptionsSetTerminate', runOptions),
    );
    try {
      for (const input of inputs) values.push(new Value(runtime, input));
      const parameters = [
        this.pointer,
        runOptions,
        [...inputs.map(({ name }) => name), ...bound.inputs.keys()],
        BigUint64Array.from(pointersOf([...values, ...bound.inputs.values()])),
        inputs.length + bound.inputs.size,
        [...wanted, ...bound.outputs.keys()],
        results.length,
        results,
      ];
      if (isBrief) runtime.call('Run', ...parameters);
      else await runtime.callAsync('Run', ...parameters);
      return wanted.map((name, index) => {
        const value = results[index] ?? 0n;
        if (name !== bound.borrowed) return copyOf(readValue(runtime, name, value));
        this.lent = value;
        return readValue(runtime, name, value);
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
    this.runtime.call('ReleaseRunOptions', this.runOptions);
    this.runtime.call('ReleaseSession', this.pointer);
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

function copyOf(tensor: Tensor): Tensor {
  return { ...tensor, data: tensor.data.slice() };
}
