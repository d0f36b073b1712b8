import os from 'node:os';
import path from 'node:path';
import { kernelLibrary } from '../../shared/kernel-library.ts';
import type { InstructionSet } from '../../shared/kernels.ts';
import type { LoadRequest } from '../../shared/protocol/messages.ts';
import { GIB } from '../../shared/sizes.ts';
import { amdOptionsFor } from './amd.ts';
import type { RuntimeDevice } from './devices.ts';
import type { Pointer, Runtime } from './library.ts';
import { Session } from './session.ts';

export interface SessionSettings {
  readonly request: LoadRequest;
  readonly device: RuntimeDevice;
  /** Where the runtime is to write the graph once its provider has compiled it. */
  readonly compileTo?: string;
  /** With that: the size of the graph's weights. */
  readonly weightBytes?: number;
  /** The file that a compiled graph was read from, if its weights are still in `weights_dir`. */
  readonly compiledFile?: string;
  /** Its place among graphs that a plugin compiles into one context, or loads from one. */
  readonly sharing?: { readonly index: number; readonly isLast: boolean };
  /** Whether WebGPU may record its runs. */
  readonly captures?: boolean;
}

/**
 * Intel's compiler narrows float32 to float16, in which a norm's squares overflow. Its own pipeline
 * for language models keeps these operators wide.
 */
const INTEL_NPU_OPTIONS = {
  load_config: JSON.stringify({
    NPU: {
      NPU_COMPILATION_MODE_PARAMS:
        'compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm',
    },
  }),
};

export async function openSession(
  runtime: Runtime,
  graph: string | Uint8Array,
  settings: SessionSettings,
): Promise<Session> {
  const options = runtime.get('CreateSessionOptions');
  const out = new BigUint64Array(1);
  try {
    configure(runtime, options, settings);
    const [create, ...source] =
      typeof graph === 'string'
        ? (['CreateSession', graph] as const)
        : (['CreateSessionFromArray', graph, graph.length] as const);
    await runtime.callAsync(create, runtime.environment, ...source, options, out);
  } finally {
    runtime.call('ReleaseSessionOptions', options);
  }
  return new Session(runtime, out[0] ?? 0n, settings.captures);
}

function configure(
  runtime: Runtime,
  options: Pointer,
  { request, device, compileTo, compiledFile, weightBytes = 0, sharing, captures }: SessionSettings,
): void {
  const set = (key: string, value: string): void =>
    runtime.call('AddSessionConfigEntry', options, key, value);
  // Records which provider takes each node. A profile would count a fused partition as one node.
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
    // The runtime names a graph's compiled parts after this path, and a context refuses a name twice.
    // So each graph spells it in its own way. Qualcomm's plugin ignores `ep.context_node_name_prefix`.
    // Intel's maps a file of weights once for each spelling, so its compiled graphs all get the same.
    const folder =
      request.weights_dir + `${path.sep}.`.repeat(compiledFile ? 0 : (sharing?.index ?? 0));
    set('session.model_external_initializers_file_folder_path', folder);
  }
  if (request.decoder?.fixed && runtime.hasSharedThreads)
    runtime.call('DisablePerSessionThreads', options);
  else runtime.call('SetIntraOpNumThreads', options, request.intra_op_num_threads ?? 0);
  // A memory pattern is kept for every new input shape, and a decoder has one at each token.
  // DirectML can't work with them at all.
  if (request.decoder || device.info.ep === 'dml') runtime.call('DisableMemPattern', options);
  // A decoder of fixed shapes has dozens of sessions, and each would keep an arena of its own.
  if (!request.memory_arena || request.decoder?.fixed) runtime.call('DisableCpuMemArena', options);
  if (request.decoder?.fixed) set('ep.dml.disable_memory_arena', '1');
  if (request.kernels) addKernels(runtime, options, request.kernels, request.intra_op_num_threads);

  if (compileTo) {
    set('ep.context_enable', '1');
    set('ep.context_file_path', compileTo);
    // The weights of the nodes left to the CPU must fit in a protobuf's 2 GiB, or lie in a file of their
    // own. But that gets even the smallest constants, and a Reshape whose shape is there doesn't load.
    if (weightBytes > GIB)
      set('ep.context_model_external_initializers_file_name', `${path.basename(compileTo)}.data`);
  } else if (request.weights_dir && device.info.plugin) {
    // A precompiled graph's binaries are looked for beside this file, which need not exist.
    set('ep.context_file_path', compiledFile ?? path.join(request.weights_dir, 'graph.onnx'));
  }
  if (sharing) set('ep.share_ep_contexts', '1');
  if (sharing?.isLast) set('ep.stop_share_ep_contexts', '1');
  // WebGPU's pool would round each weight's buffer up, to as much as twice its size.
  if (request.decoder?.fixed)
    set('ep.webgpuexecutionprovider.storageBufferCacheMode', 'lazyRelease');
  if (captures) set('ep.webgpuexecutionprovider.enableGraphCapture', '1');
  const isIntelNpu = device.info.ep === 'openvino' && device.info.type === 'npu';
  const own = {
    ...amdOptionsFor(device.info, compileTo),
    ...(isIntelNpu && request.decoder && INTEL_NPU_OPTIONS),
    ...request.provider_options,
  };
  appendProvider(runtime, options, device, own);
}

/** Our operators run on the runtime's threads. It takes one for each core, unless it is told a number. */
function addKernels(
  runtime: Runtime,
  options: Pointer,
  set: InstructionSet,
  threads: number | null | undefined,
): void {
  const add = kernelLibrary()?.func(
    'void *stagecoach_add_operators(void *api, void *options, const char *set, size_t threads)',
  );
  if (!add) throw new RangeError(`There are no kernels for ${process.platform}`);
  const most = threads && threads > 0 ? threads : os.availableParallelism();
  runtime.check(add(runtime.api, options, set, most));
}

function appendProvider(
  runtime: Runtime,
  options: Pointer,
  { info, pointer, adapterNumber }: RuntimeDevice,
  own: Record<string, string>,
): void {
  // The runtime takes a provider's options as keys, values and their count.
  const listed = (pairs: object): unknown[] => [
    Object.keys(pairs),
    Object.values(pairs),
    Object.keys(pairs).length,
  ];
  if (info.plugin) {
    const devices = BigUint64Array.of(pointer ?? 0n);
    const parameters = [options, runtime.environment, devices, devices.length, ...listed(own)];
    runtime.call('SessionOptionsAppendExecutionProvider_V2', ...parameters);
  } else if (info.ep === 'webgpu') {
    // This preference is the only way to influence WebGPU's choice of adapter.
    const powerPreference = info.shared_memory && pointer ? 'low-power' : 'high-performance';
    // By default it adds up a float16 product's thousands of terms in float16.
    const pairs = { powerPreference, enableMatmulFp32Accumulation: '1' };
    const parameters = [options, 'WebGPU', ...listed(pairs)];
    runtime.call('SessionOptionsAppendExecutionProvider', ...parameters);
  } else if (info.ep === 'dml') {
    const append = runtime.exported(
      'void *OrtSessionOptionsAppendExecutionProvider_DML(void *, int)',
    );
    runtime.check(append(options, adapterNumber));
  }
}
