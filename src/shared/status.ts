import type { BatchSummary } from './batches.ts';
import type { DeviceList, Refusal } from './devices.ts';
import type { ErrorBody } from './errors.ts';
import type { LendingStatus } from './lending.ts';
import type { MemoryStatus } from './memory.ts';
import type { NetworkStatus, PeerStatus } from './network.ts';
import type { CompiledFor } from './precompiled.ts';
import type { Device } from './protocol/providers.ts';
import type { QdqFormat, QdqReport } from './qdq.ts';
import type { SettingKey, Settings } from './settings.ts';
import type { TaskSettings } from './task-settings.ts';
import type { TaskSummary } from './tasks.ts';
import type { TensorInfo } from './tensor.ts';

/** The name of a graph's only stage. Pins are stored under stages' names, so host and UI share them. */
export const WHOLE_GRAPH = 'graph';

/** How far some long work has come. Without a total or a fraction, only its text is known. */
export interface Progress {
  readonly text: string;
  readonly done_bytes?: number;
  readonly total_bytes?: number;
  /** From 0 to 1, for work that is not counted in bytes. */
  readonly fraction?: number;
}

/** A task's own steps around a graph, such as "decode" and "labels". */
export interface TaskSteps {
  readonly before: readonly string[];
  readonly after: readonly string[];
}

export interface ModelSummary {
  readonly name: string;
  /** The name that it was added under, once it has been renamed. */
  readonly first_name?: string;
  readonly id: string;
  readonly kind: 'graph' | 'stage_graph' | 'language' | 'adapter';
  /** Of an adapter: the model that it runs on. Its name is null unless this PC knows that model. */
  readonly base?: { readonly id: string; readonly name: string | null; readonly private: boolean };
  /** What it can do, by Hugging Face's names. A graph without tasks takes only tensors. */
  readonly tasks: readonly string[];
  /** What the command `task` does with it. Absent if it generates text, or takes only tensors. */
  readonly task?: TaskSummary;
  /** What the owner said of that task, without its labels. Those stay unless new ones are given. */
  readonly task_settings?: TaskSettings;
  /** Of a copy that was quantised from examples. */
  readonly qdq?: QdqFormat;
  /** Of the last such copy that was made of it, until the host stops or the copy is removed. */
  readonly qdq_report?: QdqReport;
  /** The devices that its precompiled graphs are bound to. Absent if it has none. */
  readonly compiled_for?: readonly CompiledFor[];
  /** Set for a published pipeline, which no peer runs. */
  readonly stays_here?: true;
  readonly bytes: number;
  readonly private: boolean;
  readonly kept: boolean;
  /** A peer's model that has been used here. Only what runs here is stored. */
  readonly borrowed: boolean;
  readonly added_at: string;
  /** Null unless it is a language model. */
  readonly layers: number | null;
  /** Of a language model: the most tokens that a sequence may have with the present settings. */
  readonly context?: number;
  /** Whether it is a text encoder that gives embeddings. */
  readonly embeds: boolean;
  /** The names of such an encoder's prompts, if any has a text. */
  readonly prompts?: readonly string[];
  /** Empty for a language model. */
  readonly inputs: readonly TensorInfo[];
  readonly outputs: readonly TensorInfo[];
  /** Empty unless it is a stage graph. */
  readonly stages: readonly {
    name: string;
    inputs: readonly TensorInfo[];
    outputs: readonly TensorInfo[];
    /** The stage on whose items it runs, once for each. It then has no edges, but steps of its own. */
    for_each?: string;
    steps?: TaskSteps;
  }[];
  /** Of a stage graph with a task. */
  readonly steps?: TaskSteps;
  readonly edges: readonly { from: string; to: string }[];
  readonly notes: readonly string[];
  /** The owner's choices, by the name of the stage. */
  readonly pins: Readonly<Record<string, Pin>>;
  /** The last refusal of each of its stages on each device. They outlast an unload. */
  readonly refusals: readonly (Refusal & { stage: string })[];
}

export function generatesText({ tasks }: Pick<ModelSummary, 'tasks'>): boolean {
  return tasks.includes('text-generation');
}

export interface Pin {
  /** The stage runs there or not at all. */
  readonly device?: Device;
  readonly min_fraction_on_target?: number;
}

/** What is measured of a loaded stage. */
export interface StageFigures {
  readonly device: Device;
  readonly device_name: string;
  readonly provider: string;
  /** `runtime`, or the instruction set of our own kernels. A peer may name one that is unknown here. */
  readonly kernels: string;
  readonly pid: number;
  /** Of the nodes, and of the weights' bytes. Null is unknown. */
  readonly fraction_on_target: number | null;
  readonly weight_fraction_on_target: number | null;
  readonly node_counts: Readonly<Record<string, number>>;
  /** How many nodes of each operator the device left to the CPU. */
  readonly fallback_ops: Readonly<Record<string, number>>;
  /** What its numbers were compared with. Null on the CPU, which is the measure. */
  readonly verified: 'cpu' | 'example' | 'itself' | 'unverified' | null;
  /** What was changed in the graph to suit the device. */
  readonly rewrites: readonly string[];
  readonly rss_bytes: number;
  readonly peak_rss_bytes: number;
  /** What Windows counts on the GPU or NPU for the worker. It may overlap RSS: don't add them. */
  readonly device_memory_bytes: number | null;
  readonly runs: number;
  readonly total_run_s: number;
  readonly active_sequences: number;
  /** Why the devices that were tried before this one were refused. */
  readonly refusals: readonly Refusal[];
}

export interface StageStatus extends StageFigures {
  readonly model: string;
  /** For people: a stage graph's name for the stage, or "embedding, layers 0–9". */
  readonly name: string;
  readonly layers: readonly [number, number] | null;
  /** The peer that runs the stage; null for this host. */
  readonly peer: { readonly id: string; readonly name: string } | null;
  /** Whether this host runs it for peers. */
  readonly lent: boolean;
  /** Where a model's prompts have workers of their own: whether it reads those, or makes the tokens. */
  readonly role: 'both' | 'prefill' | 'decode';
}

export interface RouteStatus {
  readonly model: string;
  readonly state: 'loading' | 'ready';
  /** While it is loading. */
  readonly progress: Progress | null;
  readonly stages: readonly StageStatus[];
  /** The stages of each further route that takes a batch's items, or requests that spill over. */
  readonly replicas?: readonly (readonly StageStatus[])[];
  /** The ids of the adapters that are loaded on it. */
  readonly adapters: readonly string[];
}

/** A stage that is being compiled for a GPU or an NPU, or waits for that, while another device answers. */
export interface CompileStatus {
  readonly model: string;
  readonly stage: string;
  readonly devices: readonly Device[];
  /** It waits for another compile, or for memory. */
  readonly state: 'running' | 'waiting';
  readonly progress: Progress;
  /** Whether the stage is for peers. */
  readonly lent: boolean;
}

/** Work that a page has started, and that runs or has failed. */
export interface JobStatus {
  readonly id: string;
  readonly progress: Progress | null;
  readonly error: ErrorBody | null;
}

/** There is one self-test at a time, one installation of each provider, and one quantisation of each model. */
export function jobIdOf(job: { command: string; name?: string; model?: string }): string {
  const subject = job.command === 'quantize' ? job.model : job.name;
  return subject === undefined ? job.command : `${job.command} ${subject}`;
}

/** Something that the owner must not miss. */
export interface Notice {
  readonly id: string;
  readonly text: string;
}

/** Settings that are not in force yet: each waits for a restart, or for running requests to end. */
export type PendingSettings = Partial<Record<SettingKey, 'restart' | 'requests'>>;

export interface Status {
  readonly id: string;
  readonly name: string;
  readonly version: string;
  /** The HTTP address, if this host serves one. */
  readonly url: string | null;
  readonly contributing: boolean;
  /** Why it is or isn't lending, as a sentence. */
  readonly contributing_reason: string;
  readonly lending: LendingStatus;
  /** Tokens that this host's own requests generated in the last seconds, for each second. */
  readonly tokens_per_s: number;
  readonly memory: MemoryStatus;
  /** Null until something has needed them, or the `devices` command has looked. */
  readonly hardware: DeviceList | null;
  /** This host's workers, for its own models and for peers'. */
  readonly stages: readonly StageStatus[];
  readonly peers: readonly PeerStatus[];
  /** Null outside a network. */
  readonly network: NetworkStatus | null;
  readonly models: readonly ModelSummary[];
  readonly routes: readonly RouteStatus[];
  readonly compiles: readonly CompileStatus[];
  readonly jobs: readonly JobStatus[];
  /** The newest first. */
  readonly batches: readonly BatchSummary[];
  /** Of the window's chats: `revision` changes when one does, and `answering` counts answers under way. */
  readonly chats: { readonly revision: string; readonly answering: number };
  readonly notices: readonly Notice[];
  /** The settings, flags included. */
  readonly settings: Omit<Settings, 'api_key'>;
  /** Whether an API key is set. */
  readonly needs_key: boolean;
  readonly pending_settings: PendingSettings;
}

/** A part of a language model. `layers` is half-open. */
export function describeLanguagePart(part: {
  readonly hasEmbedding: boolean;
  readonly layers: readonly [number, number] | null;
  readonly hasHead: boolean;
}): string {
  const { hasEmbedding, layers, hasHead } = part;
  const pieces = [
    hasEmbedding && 'embedding',
    layers && `layers ${layers[0]}–${layers[1] - 1}`,
    hasHead && 'head',
  ];
  return pieces.filter(Boolean).join(', ');
}
