import { z } from 'zod';

export const deviceSchema = z.enum(['cpu', 'gpu', 'npu']);
export type Device = z.infer<typeof deviceSchema>;

export interface Provider {
  /** The name in a `load`. */
  readonly ep: string;
  /** The name in the runtime. */
  readonly name: string;
  readonly device: Device;
}

export const CPU_PROVIDER: Provider = { ep: 'cpu', name: 'CPUExecutionProvider', device: 'cpu' };

/** In the order in which a device's providers are tried. */
export const PROVIDERS: readonly Provider[] = [
  CPU_PROVIDER,
  { ep: 'dml', name: 'DmlExecutionProvider', device: 'gpu' },
  { ep: 'webgpu', name: 'WebGpuExecutionProvider', device: 'gpu' },
  { ep: 'vitisai', name: 'VitisAIExecutionProvider', device: 'npu' },
  { ep: 'openvino', name: 'OpenVINOExecutionProvider', device: 'npu' },
  { ep: 'qnn', name: 'QNNExecutionProvider', device: 'npu' },
];
