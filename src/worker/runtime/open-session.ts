import path from 'node:path';
import type { LoadRequest } from '../../shared/protocol/messages.ts';
import type { RuntimeDevice } from './devices.ts';
import { stringAt, type Pointer, type Runtime } from './library.ts';
import { Session } from './session.ts';

export interface SessionSettings {
  readonly request: LoadRequest;
  readonly device: RuntimeDevice;
  /** Where the runtime is to write the graph once its provider has compiled it. */
  readonly compileTo?: string;
}

export async function openSession(
  runtime: Runtime,
  graph: string | Uint8Array,
  settings: SessionSettings,
): Promise<Session> {
  const { environment } = runtime;
  const options = runtime.get('CreateSessionOptions');
  const out = new BigUint64Array(1);
  try {
    configure(runtime, options, settings);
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

export interface AssignedNode {
  readonly provider: string;
  readonly name: string;
  readonly operator: string;
}

/** Which provider took each node, by the runtime's own account. */
export function assignmentOf({ runtime, pointer }: Session): AssignedNode[] {
  return runtime.getList('Session_GetEpGraphAssignmentInfo', pointer).items.flatMap((part) => {
    const provider = stringAt(runtime.get('EpAssignedSubgraph_GetEpName', part));
    return runtime.getList('EpAssignedSubgraph_GetNodes', part).items.map((node) => ({
      provider,
      name: stringAt(runtime.get('EpAssignedNode_GetName', node)),
      operator: stringAt(runtime.get('EpAssignedNode_GetOperatorType', node)),
    }));
  });
}

function configure(
  runtime: Runtime,
  options: Pointer,
  { request, device, compileTo }: SessionSettings,
): void {
  const set = (key: string, value: string): void => {
    runtime.call('AddSessionConfigEntry', options, key, value);
  };
  // The profile is no substitute: it counts a fused partition as one node, and adds copies.
  set('session.record_ep_graph_assignment_info', '1');
  // Idle threads otherwise spin against the next stage's: two chained workers kept 0.53 of one
  // worker's speed by default, 0.69 without any spinning, and 0.90 with this.
  set('session.force_spinning_stop', '1');
  // Within a run, too, a thread without work soon gives its core up. Two workers that read prompts at
  // once kept 0.72 of one worker's speed without this, and 0.96 with it; one alone lost nothing.
  if (request.decoder) set('session.intra_op.spin_duration_us', '100');
  if (request.weights_dir) {
    // It may be a peer's graph, which was checked as ONNX: the runtime must not guess another format.
    set('session.load_model_format', 'ONNX');
    set('session.model_external_initializers_file_folder_path', request.weights_dir);
  }
  runtime.call('SetIntraOpNumThreads', options, request.intra_op_num_threads ?? 0);
  // A memory pattern is kept for every new input shape, and a decoder has one at each token.
  // DirectML can't work with them at all.
  if (request.decoder || device.info.ep === 'dml') runtime.call('DisableMemPattern', options);
  if (!request.memory_arena) runtime.call('DisableCpuMemArena', options);

  if (compileTo) {
    set('ep.context_enable', '1');
    set('ep.context_file_path', compileTo);
    // Or the weights of the nodes left to the CPU would have to fit in a protobuf's 2 GiB.
    set('ep.context_model_external_initializers_file_name', 'weights.bin');
  } else if (request.weights_dir && device.info.plugin) {
    // A precompiled graph's binaries are looked for beside this file, which need not exist.
    set('ep.context_file_path', path.join(request.weights_dir, 'graph.onnx'));
  }
  appendProvider(runtime, options, device, request.provider_options ?? {});
}

function appendProvider(
  runtime: Runtime,
  options: Pointer,
  { info, pointer, adapterNumber }: RuntimeDevice,
  own: Record<string, string>,
): void {
  if (info.plugin) {
    const devices = BigUint64Array.of(pointer ?? 0n);
    runtime.call(
      'SessionOptionsAppendExecutionProvider_V2',
      options,
      runtime.environment,
      devices,
      1,
      Object.keys(own),
      Object.values(own),
      Object.keys(own).length,
    );
  } else if (info.ep === 'webgpu') {
    // This is the only say that WebGPU gives in its choice of adapter.
    const preference = info.shared_memory && pointer ? 'low-power' : 'high-performance';
    runtime.call(
      'SessionOptionsAppendExecutionProvider',
      options,
      'WebGPU',
      ['powerPreference'],
      [preference],
      1,
    );
  } else if (info.ep === 'dml') {
    const append = runtime.exported(
      'void *OrtSessionOptionsAppendExecutionProvider_DML(void *, int)',
    );
    runtime.check(append(options, adapterNumber));
  }
}
