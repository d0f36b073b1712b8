import { StagecoachError } from '../../shared/errors.ts';
import type { LoadRequest } from '../../shared/protocol/messages.ts';
import { PROVIDERS, type Provider } from '../../shared/protocol/providers.ts';
import type { Pointer, Runtime } from './library.ts';

export function providerFor(runtime: Runtime, ep: string): Provider {
  const names = runtime.availableProviders();
  const available = PROVIDERS.filter(({ name }) => names.includes(name));
  const provider = available.find((candidate) => candidate.ep === ep);
  if (provider) return provider;
  throw new StagecoachError(
    'no_runnable_device',
    `This worker has no execution provider "${ep}".`,
    `Use one of: ${available.map((candidate) => candidate.ep).join(', ')}.`,
  );
}

export function configure(runtime: Runtime, options: Pointer, request: LoadRequest): void {
  const set = (key: string, value: string): void => {
    runtime.call('AddSessionConfigEntry', options, key, value);
  };
  // The profile is no substitute: it counts a fused partition as one node, and adds copies.
  set('session.record_ep_graph_assignment_info', '1');
  // Idle threads otherwise spin against the next stage's: two chained workers kept 0.53 of one
  // worker's speed by default, 0.69 without any spinning, and 0.90 with this.
  set('session.force_spinning_stop', '1');
  if (request.weights_dir) {
    // It may be a peer's graph, which was checked as ONNX: the runtime must not guess another format.
    set('session.load_model_format', 'ONNX');
    set('session.model_external_initializers_file_folder_path', request.weights_dir);
  }
  runtime.call('SetIntraOpNumThreads', options, request.intra_op_num_threads ?? 0);
  // A memory pattern is kept for every new input shape, and a decoder has one at each token.
  // DirectML can't work with them at all.
  if (request.decoder || request.ep === 'dml') runtime.call('DisableMemPattern', options);

  if (request.ep === 'webgpu') {
    runtime.call('SessionOptionsAppendExecutionProvider', options, 'WebGPU', null, null, 0);
  } else if (request.ep === 'dml') {
    const append = runtime.exported(
      'void *OrtSessionOptionsAppendExecutionProvider_DML(void *, int)',
    );
    runtime.check(append(options, request.device_id ?? 0));
  }
}
