import { z } from 'zod';
import type { ErrorBody } from './errors.ts';
import { deviceSchema, type Device, type Provider } from './protocol/providers.ts';
import { formatSize } from './sizes.ts';

/** A vendor's provider library. */
export const pluginSchema = z.object({
  path: z.string(),
  version: z.string().nullable(),
  /** Its name in the Windows ML catalog, which must prepare it in each process that loads it. */
  catalog: z.string().optional(),
  /** The copy of Windows ML that has listed it, if the owner has fetched one. */
  catalog_library: z.string().optional(),
});
export type Plugin = z.infer<typeof pluginSchema>;

/** One piece of hardware as one provider offers it. Two providers may offer the same GPU. */
export const deviceInfoSchema = z.object({
  /** The same from one start to the next. */
  id: z.string(),
  /** The hardware's own type: QNN and OpenVINO have CPU devices too. */
  type: deviceSchema,
  /** The provider's name in a `load`, and in the runtime. */
  ep: z.string(),
  provider: z.string(),
  vendor: z.string(),
  name: z.string(),
  /** On Windows, the adapter's LUID. */
  adapter_id: z.string().nullable(),
  /** Null for a device that shares the machine's RAM. */
  own_memory_bytes: z.number().nonnegative().nullable(),
  shared_memory: z.boolean(),
  driver: z.string().nullable(),
  /** Of a WebGPU adapter: whether it has been seen to compute in float16. */
  has_float16: z.boolean().optional(),
  /** Set for one stage, whose faster graphs it has failed on. See docs/gpus.md. */
  takes_plain_form: z.boolean().optional(),
  /** Null for a provider that is part of the runtime. */
  plugin: pluginSchema.nullable(),
});
export type DeviceInfo = z.infer<typeof deviceInfoSchema>;

/** A provider's own choice of adapter, for where the system lists none. */
export function isDefaultAdapter({ id }: DeviceInfo): boolean {
  return id.endsWith(':default');
}

/** A device of which only the provider is known. */
export function deviceOf({ ep, name, device }: Provider): DeviceInfo {
  return {
    id: ep === 'cpu' ? ep : `${ep}:default`,
    type: device,
    ep,
    provider: name,
    vendor: '',
    name: ep === 'cpu' ? 'CPU' : `Default ${device.toUpperCase()} (${ep})`,
    adapter_id: null,
    own_memory_bytes: null,
    shared_memory: true,
    driver: null,
    plugin: null,
  };
}

/** A provider for this PC: from the Windows ML catalog, or a maker's own `package`. */
export const offerSchema = z.object({
  name: z.string(),
  version: z.string().nullable(),
  installed: z.boolean(),
  package: z
    .object({
      title: z.string(),
      bytes: z.number(),
      terms: z.string(),
      /** Set for Windows ML's library: the provider that it is fetched for. */
      brings: z.string().optional(),
      /** Whether the home has a copy, of this version or an older one. */
      fetched: z.boolean(),
    })
    .optional(),
});
export type ProviderOffer = z.infer<typeof offerSchema>;

/** What the owner is told before a maker's package is fetched. */
export function describeTerms({ bytes, terms }: { bytes: number; terms: string }): string {
  return `It is ${formatSize(bytes)}, from PyPI. By installing it you accept ${terms}.`;
}

/** What a stage reports that runs on ONNX Runtime's kernels alone. */
export const RUNTIME_KERNELS = 'runtime';

/** The kernels that quantised models get on this PC's CPU. */
export interface CpuKernels {
  /** `runtime`, or the instruction set of our own. */
  readonly name: string;
  /** Why they are not ours, as a sentence. */
  readonly reason: string | null;
}

/** Kernels' name for people. */
export function describeKernels(name: string): string {
  return name === RUNTIME_KERNELS ? "ONNX Runtime's" : `Stagecoach's, for ${name.toUpperCase()}`;
}

export interface DeviceList {
  readonly onnxruntime: string | null;
  readonly devices: readonly DeviceInfo[];
  readonly kernels: CpuKernels;
  readonly offers: readonly ProviderOffer[];
  /** Provider libraries that gave no device, and why. */
  readonly problems: readonly (ErrorBody & { source: string })[];
}

/** Why a stage was not admitted on a device. */
export type Refusal = ErrorBody & { readonly device: Device; readonly device_name?: string };

/** One model on one device, in the self-test. What could not be measured is null. */
export interface DoctorCheck {
  /** The small graph, the small decoder, the made-up layer of real size, or a stored model. */
  readonly model: 'graph' | 'decoder' | 'layer' | 'stored';
  readonly stage: string;
  readonly context: number | null;
  readonly passed: boolean;
  /** False if the test lacked memory, inputs or time. Then `refusal` says nothing against the device. */
  readonly tested: boolean;
  readonly refusal: ErrorBody | null;
  readonly kernels: string | null;
  readonly fraction_on_target: number | null;
  readonly weight_fraction_on_target: number | null;
  readonly fallback_ops: Readonly<Record<string, number>>;
  /** Against the CPU's outputs, as a share of their size. */
  readonly error: number | null;
  /** How long the worker took to load it, with any compile. */
  readonly load_ms: number | null;
  readonly run_ms: number | null;
  /** Of a decoder: the length of the prompt that was timed, after which tokens were decoded one by one. */
  readonly prompt_tokens: number | null;
  readonly prefill_tokens_per_s: number | null;
  readonly decode_tokens_per_s: number | null;
  readonly peak_rss_bytes: number | null;
}

export interface DoctorReport extends Omit<DeviceList, 'devices'> {
  readonly version: string;
  readonly node: string;
  readonly system: string;
  readonly total_memory_bytes: number;
  readonly devices: readonly (DeviceInfo & {
    /** The small graph and the small decoder. */
    readonly checks: readonly DoctorCheck[];
    /** The made-up layer, or the stored model's stages. */
    readonly real_size: readonly DoctorCheck[];
  })[];
  /** The stored model that was tested, if any. */
  readonly model: string | null;
  /** The same as plain text, for a bug report. It holds no secrets, and names no model but that one. */
  readonly text: string;
}

/** What a report's rows of real size are about, as a sentence. */
export function describeRealSize({ model }: Pick<DoctorReport, 'model'>): string {
  return model === null
    ? "The layer is one of Qwen3-1.7B's 28, with random int4 weights. Its rates are of that layer alone."
    : `The stored model is ${model}. Each rate is of the layers that are named with it.`;
}

/** Tokens a second, to three digits. */
export function formatRate(tokensPerS: number): string {
  return `${tokensPerS.toLocaleString('en', { maximumSignificantDigits: 3 })} tok/s`;
}

/** A percentage, rounded down so that 100% means all and a missed limit never reads as met. */
export function formatFraction(fraction: number, roundingMode: 'floor' | 'ceil' = 'floor'): string {
  const options = { style: 'percent', maximumSignificantDigits: 3, roundingMode } as const;
  return new Intl.NumberFormat('en', options).format(fraction);
}
