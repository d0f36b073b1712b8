import type { Tensor } from '../../shared/tensor.ts';
import { onAbort } from '../../shared/waiting.ts';
import type { Pointer, Runtime } from './library.ts';
import { readValue, takePort, Value, type Port } from './values.ts';

/** A value that the graph reads under one name and overwrites under another. */
export interface SharedValue {
  readonly input: string;
  readonly output: string;
  readonly value: Value;
}

/** One loaded graph. Runs must take turns. */
export class Session {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  private readonly runOptions: Pointer;

  constructor(
    readonly runtime: Runtime,
    readonly pointer: Pointer,
  ) {
    this.inputs = this.ports('Input');
    this.outputs = this.ports('Output');
    this.runOptions = runtime.get('CreateRunOptions');
  }

  /** Resolves with every output but the shared ones, in the graph's order. */
  async run(
    inputs: readonly Tensor[],
    signal?: AbortSignal,
    shared: readonly SharedValue[] = [],
  ): Promise<Tensor[]> {
    const { runtime, runOptions } = this;
    const sharedOutputs = new Set(shared.map(({ output }) => output));
    const wanted = this.outputs.map(({ name }) => name).filter((name) => !sharedOutputs.has(name));
    const sharedPointers = shared.map(({ value }) => value.pointer);
    const results = BigUint64Array.from([...wanted.map(() => 0n), ...sharedPointers]);
    const values: Value[] = [];
    runtime.call('RunOptionsUnsetTerminate', runOptions);
    const stopListening = onAbort(signal, () => runtime.call('RunOptionsSetTerminate', runOptions));
    try {
      for (const input of inputs) values.push(new Value(runtime, input));
      await runtime.callAsync(
        'Run',
        this.pointer,
        runOptions,
        [...inputs.map(({ name }) => name), ...shared.map(({ input }) => input)],
        BigUint64Array.from([...values.map(({ pointer }) => pointer), ...sharedPointers]),
        inputs.length + shared.length,
        [...wanted, ...sharedOutputs],
        results.length,
        results,
      );
      return wanted.map((name, index) => readValue(runtime, name, results[index] ?? 0n));
    } catch (error) {
      signal?.throwIfAborted();
      throw error;
    } finally {
      stopListening();
      for (const value of values) value.release();
      for (const result of results.subarray(0, wanted.length)) runtime.call('ReleaseValue', result);
    }
  }

  release(): void {
    this.runtime.call('ReleaseRunOptions', this.runOptions);
    this.runtime.call('ReleaseSession', this.pointer);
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
