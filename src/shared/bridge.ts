import { z } from 'zod';
import { BATCH_COMMANDS, type BatchResults } from './batches.ts';
import type { CatalogueEntry } from './catalogue.ts';
import { CONVERSATION_COMMANDS, type ConversationResults } from './conversations.ts';
import type { DeviceList, DoctorReport } from './devices.ts';
import { storeEnvironmentSchema, type DiscoveredModel } from './discover.ts';
import type { ErrorBody } from './errors.ts';
import { HUB_COMMANDS, type HubResults } from './hub.ts';
import type { ReservationStatus } from './memory.ts';
import type { NetworkStatus, SharedModel } from './network.ts';
import { deviceSchema } from './protocol/providers.ts';
import { qdqOrderSchema, type QdqReport } from './qdq.ts';
import { discoverySchema, MEMORY_SETTINGS, settingsSchema, type Settings } from './settings.ts';
import type { CompileStatus, ModelSummary, Progress, StageStatus, Status } from './status.ts';
import { taskSettingsSchema } from './task-settings.ts';
import type { Preview, TaskResults } from './tasks.ts';
import { tensorSchema, type Tensor } from './tensor.ts';

/** Before an upload's id, in the source of `add`. */
export const UPLOAD_PREFIX = 'upload:';

/** The usual length of the owner's completions. A model without a chat template seldom stops by itself. */
export const COMPLETION_TOKENS = 256;

export const quantizationSchema = z.enum(['int4', 'int8', 'none']);
export type Quantization = z.infer<typeof quantizationSchema>;

const nothing = z.object({});
const model = z.string().min(1);
/** A member's name or id. */
const peer = z.string().min(1);

/** What the owner can ask of a host. The window, the browser and the command line all use it. */
export const COMMANDS = {
  status: nothing,
  /** Emits the status whenever it changes, until it is cancelled. */
  watch: nothing,
  /** Gives the notices that no command has printed yet, once. */
  notices_take: nothing,
  notice_dismiss: z.object({ id: z.string() }),
  models: nothing,
  catalogue: nothing,
  /** A command sends its own variables, which a running host may not have. */
  discover: z.object({ environment: storeEnvironmentSchema.optional() }),
  add: z.object({
    /** An absolute path, a Hugging Face id or URL, or `upload:ID[/NAME]` for files sent by a browser. */
    source: z.string().min(1),
    /** Of a folder, the only files to consider: those that were dropped together. */
    only: z.array(z.string()).optional(),
    /** Of a source that holds several models, the path of one inside it. */
    pick: z.string().optional(),
    /** Of an adapter, the model that it is for. Without it, the one that its config names. */
    base: model.optional(),
    /** Leaves an upload in place, for a further pick. */
    keep_upload: z.boolean().optional(),
    /** A stage graph's manifest, for graphs that come without one. */
    manifest: z.unknown().optional(),
    /** What a graph does, in place of what its own files say. */
    task: taskSettingsSchema.optional(),
    name: z.string().optional(),
    quantize: quantizationSchema.optional(),
    private: z.boolean().optional(),
  }),
  add_sample: nothing,
  /** Deletes what a browser has sent as `upload:ID`, and no longer needs. */
  upload_discard: z.object({ source: z.string() }),
  /** A model that has adapters is removed only together with them. */
  remove: z.object({ model, with_adapters: z.boolean().optional() }),
  rename: z.object({ model, name: z.string() }),
  /** With `wait`, it answers only once the model's compiles in the background have ended. */
  load: z.object({ model, keep: z.boolean().optional(), wait: z.boolean().optional() }),
  unload: z.object({ model }),
  share: z.object({ model, private: z.boolean() }),
  /** Replaces the stage's pin. One without a device and a fraction is taken away. */
  pin: z.object({
    model,
    stage: z.string(),
    device: deviceSchema.optional(),
    min_fraction_on_target: z.number().min(0).max(1).optional(),
  }),
  devices: z.object({ refresh: z.boolean().optional() }),
  /** Downloads one of the providers that `devices` lists as `offers`. */
  provider_install: z.object({ name: z.string().min(1) }),
  provider_remove: z.object({ name: z.string().min(1) }),
  /** With `model`, that stored model is timed in place of a made-up layer. */
  doctor: z.object({ model: model.optional() }),
  /** The latest report since the host started. */
  doctor_report: nothing,
  /** Starts a command that goes on without its caller. `status` lists it under `jobs`. */
  job_start: z.discriminatedUnion('command', [
    z.object({ command: z.literal('provider_install'), name: z.string().min(1) }),
    z.object({ command: z.literal('doctor'), model: model.optional() }),
    qdqOrderSchema.extend({ command: z.literal('quantize') }),
  ]),
  job_cancel: z.object({ id: z.string() }),
  /** What setting a memory limit would unload. It changes nothing. */
  limit_preview: z.object({ key: z.enum(MEMORY_SETTINGS), value: z.unknown().optional() }),
  /** Unloads the route or the loan that holds a reservation. */
  release: z.object({ reservation: z.string() }),
  /** Stops lending for this many minutes. 0 ends a pause. */
  pause: z.object({
    minutes: z
      .number()
      .min(0)
      .max(7 * 24 * 60),
  }),
  ...CONVERSATION_COMMANDS,
  ...BATCH_COMMANDS,
  ...HUB_COMMANDS,
  run: z.object({
    model,
    /** What to run, without keeping it, if no model has that name. */
    path: z.string().optional(),
    /** An input named '' takes the graph's next unfed one. */
    inputs: z.array(z.union([z.object({ name: z.string(), file: z.string() }), tensorSchema])),
  }),
  /** Does a model's task. tasks.ts has the inputs' forms. A file's path may be `upload:ID/NAME`. */
  task: z.object({
    model,
    /** What to run, without keeping it, if no model has that name. */
    path: z.string().optional(),
    inputs: z.array(z.unknown()),
    parameters: z.record(z.string(), z.unknown()).optional(),
  }),
  /** Says what a stored graph does, or with null that it takes only tensors. It gets another id. */
  set_task: z.object({
    model,
    task: taskSettingsSchema.nullable(),
    /** A source as `add` takes it, with the model's tokenizer or its configs. */
    files: z.string().min(1).optional(),
  }),
  /** Adds a copy of a graph that is quantised from examples. */
  quantize: qdqOrderSchema,
  /** A picture as the tasks see it. `file` is as for `task`. */
  picture_preview: z.object({ file: z.unknown() }),
  /** Takes the body of a chat completion request. */
  chat: z.looseObject({}),
  /** Takes the body of a completion request. */
  complete: z.looseObject({}),
  embed: z.object({
    model,
    inputs: z.array(z.string()).min(1),
    prompt_name: z.string().optional(),
  }),
  config_get: nothing,
  config_set: z.object({ key: z.string(), value: z.unknown().optional() }),
  network_create: settingsSchema
    .pick({ bootstrap: true })
    .extend({ discovery: discoverySchema })
    .partial(),
  network_invite: nothing,
  network_join: z.object({ invite: z.string() }),
  network_leave: nothing,
  network_remove: z.object({ peer }),
  /** Ends a peer's ban. */
  network_pardon: z.object({ peer }),
  network_models: nothing,
  /** Gives a name to the model that members share under it now. `id`, or its start, picks one of several. */
  network_take: z.object({ model, id: z.string().optional() }),
  /** Lets a member's model run here while `lend_models` is `approved`. */
  network_approve: z.object({ model, approved: z.boolean() }),
  /** Has Windows ask for an administrator's consent to let links in. */
  network_firewall: nothing,
};

export interface ToolCall {
  readonly id: string;
  readonly type: 'function';
  readonly function: { readonly name: string; readonly arguments: string };
}

export interface ChatResult {
  readonly text: string;
  /** What the model thought before it answered. */
  readonly reasoning_content?: string;
  readonly tool_calls?: readonly ToolCall[];
  readonly finish_reason: 'stop' | 'length' | 'tool_calls';
  readonly prompt_tokens: number;
  /** Of those, how many the prefix cache had. */
  readonly cached_tokens: number;
  /** How many draft tokens were proposed, and how many of those were accepted. */
  readonly guessed_tokens: number;
  readonly accepted_tokens: number;
  readonly output_ids: readonly number[];
  readonly ttft_ms: number;
  /** After the first token; null for an answer of one. */
  readonly tokens_per_s: number | null;
  readonly route: readonly StageStatus[];
}

interface Results extends ConversationResults, BatchResults, HubResults {
  status: Status;
  watch: null;
  notices_take: string[];
  notice_dismiss: null;
  models: ModelSummary[];
  catalogue: CatalogueEntry[];
  discover: DiscoveredModel[];
  /** `replaced` says that another model had the name, and `existed` that this one had. */
  add: ModelSummary & { replaced: boolean; existed: boolean };
  add_sample: Results['add'];
  upload_discard: null;
  remove: { removed: string; adapters?: string[] };
  rename: ModelSummary;
  load: { model: string; stages: readonly StageStatus[]; compiles: readonly CompileStatus[] };
  unload: { unloaded: string };
  share: ModelSummary;
  set_task: ModelSummary;
  quantize: QdqReport;
  pin: ModelSummary;
  devices: DeviceList;
  provider_install: DeviceList;
  provider_remove: DeviceList;
  doctor_report: DoctorReport | null;
  job_start: null;
  job_cancel: null;
  doctor: DoctorReport;
  limit_preview: { unloads: readonly ReservationStatus[] };
  release: { released: readonly ReservationStatus[] };
  pause: { paused_until: string | null };
  run: { outputs: readonly Tensor[]; stages: readonly StageStatus[] };
  task: TaskResults & { stages: readonly StageStatus[] };
  picture_preview: Preview;
  chat: ChatResult;
  complete: ChatResult;
  /** `truncated` has the indexes of the inputs that were cut to `max_tokens`. */
  embed: { embeddings: number[][]; truncated: readonly number[]; max_tokens: number };
  config_get: Settings;
  config_set: { key: string; value: unknown; restart_needed: boolean; waits_for_requests: boolean };
  network_create: { invite: string };
  network_invite: { invite: string };
  /** `problems` says why the hosts that were dialled gave no link. */
  network_join: { joined: true; peers_online: number; problems: NetworkStatus['problems'] };
  network_leave: { left: true };
  /** Earlier invites are void. */
  network_remove: { removed: { id: string; name: string }; invite: string };
  network_pardon: { pardoned: { id: string; name: string } };
  network_models: readonly SharedModel[];
  network_take: { name: string; id: string };
  network_approve: { id: string; approved: boolean };
  network_firewall: { firewall: 'open' };
}

export type Command = keyof typeof COMMANDS;
export type Parameters<Name extends Command> = z.infer<(typeof COMMANDS)[Name]>;
export type Result<Name extends Command> = Results[Name];

export type BridgeEvent =
  | { readonly type: 'progress'; readonly progress: Progress }
  | { readonly type: 'text'; readonly text: string; readonly is_reasoning?: boolean }
  | { readonly type: 'status'; readonly status: Status };

export interface CallOptions {
  readonly signal?: AbortSignal;
  readonly onEvent?: (event: BridgeEvent) => void;
}

/** A call rejects with a StagecoachError. */
export type Bridge = <Name extends Command>(
  command: Name,
  parameters: Parameters<Name>,
  options?: CallOptions,
) => Promise<Result<Name>>;

/** What crosses IPC or HTTP for one call: any number of events, then a result or an error. */
export type BridgeMessage = { event: BridgeEvent } | { result: unknown } | { error: ErrorBody };
