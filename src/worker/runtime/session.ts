import type { LoadRequest } from '../../shared/protocol/messages.ts';
import type { Tensor } from '../../shared/tensor.ts';
import { onAbort } from '../../shared/waiting.ts';
import { stringAt, type Pointer, type Runtime } from './library.ts';
import { configure } from './session-options.ts';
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

  private constructor(
    readonly runtime: Runtime,
    private readonly pointer: Pointer,
  ) {
    this.inputs = this.ports('Input');
    this.outputs = this.ports('Output');
    this.runOptions = runtime.get('CreateRunOptions');
  }

  static async open(
    runtime: Runtime,
    graph: string | Uint8Array,
    request: LoadRequest,
  ): Promise<Session> {
    const { environment } = runtime;
    const options = runtime.get('CreateSessionOptions');
    const out = new BigUint64Array(1);
    try {
      configure(runtime, options, request);
      await (typeof graph === 'string'
        ? runtime.callAsync('CreateSession', environment, graph, options, out)
        : runtime.callAsync(
            'CreateSessionFromArray',
            environment,
            graph,
            graph.length,
            options,
            out,
          ));
    } finally {
      runtime.call('ReleaseSessionOptions', options);
    }
    return new Session(runtime, out[0] ?? 0n);
  }

  /** How many nodes each provider took, by the runtime's own assignment. */
  nodeCounts(): Record<string, number> {
    const { runtime } = this;
    const counts: Record<string, number> = {};
    for (const part of runtime.getList('Session_GetEpGraphAssignmentInfo', this.pointer).items) {
      const provider = stringAt(runtime.get('EpAssignedSubgraph_GetEpName', part));
      const nodes = runtime.getList('EpAssignedSubgraph_GetNodes', part).items;
      counts[provider] = (counts[provider] ?? 0) + nodes.length;
    }
    return counts;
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
