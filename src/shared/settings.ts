import { z } from 'zod';
import { deviceSchema } from './protocol/providers.ts';
import { scheduleSchema } from './schedule.ts';
import { parseSize } from './sizes.ts';

export interface Address {
  readonly host: string;
  readonly port: number;
}

/** Reads `HOST:PORT`, with an IPv6 host in brackets. */
export function parseAddress(text: string): Address | undefined {
  const match = /^(?:\[([\da-f:.]+)\]|([\w.-]+)):(\d{1,5})$/i.exec(text.trim());
  const host = match?.[1] ?? match?.[2];
  const port = Number(match?.[3]);
  return host !== undefined && port >= 1 && port <= 65535 ? { host, port } : undefined;
}

export function isLoopback(host: string): boolean {
  return /^(localhost|127(\.\d{1,3}){3}|\[?::1\]?)$/i.test(host);
}

export function formatAddress({ host, port }: Address): string {
  return `${host.includes(':') ? `[${host}]` : host}:${port}`;
}

export const addressSchema = z.string().max(300).refine(parseAddress, 'expected HOST:PORT');

/** A model's layers from `first` to `last`. Both are included, as Meshnet counts them. */
export interface ShardName {
  readonly model: string;
  readonly first: number;
  readonly last: number;
}

/** Reads `MODEL:START-END`. The model's name may have colons of its own. */
export function parseShard(text: string): ShardName | undefined {
  const [, model, start, end] = /^(.+):(\d{1,6})[-–](\d{1,6})$/.exec(text.trim()) ?? [];
  const [first, last] = [Number(start), Number(end)];
  return model !== undefined && first <= last ? { model, first, last } : undefined;
}

/** An origin as browsers send it, or undefined if the text names more or less than an origin. */
export function parseOrigin(text: string): string | undefined {
  const bare = text.trim().replace(/\/$/, '');
  if (!/^[a-z][a-z\d+.-]*:\/\/[^\s/?#@*]+$/i.test(bare) || !URL.canParse(bare)) return undefined;
  // An extension's or an app's scheme has no origin by the URL standard, yet is sent as one.
  const { origin } = new URL(bare);
  return origin === 'null' ? bare.toLowerCase() : origin;
}

export const discoverySchema = z.enum(['lan', 'internet', 'off']);

const port = z.int().min(0).max(65535);
const size = z
  .union([z.string(), z.int().transform(String)])
  .refine((text) => parseSize(text, 1) !== undefined, 'expected a size such as 8GiB, 512m or 50%');
const absoluteSize = size.refine((text) => !text.includes('%'), 'expected a size such as 10MB');
const origin = z
  .string()
  .refine(
    (text) => text === '*' || parseOrigin(text) !== undefined,
    'expected an origin such as http://localhost:3000, or *',
  );
const shard = z.string().refine(parseShard, 'expected MODEL:START-END, with START at most END');
const modelId = z.string().regex(/^[0-9a-f]{64}$/, "expected a model's whole id");

interface Setting<Schema extends z.ZodType> {
  readonly schema: Schema;
  readonly preset: z.output<Schema>;
}

function setting<Schema extends z.ZodType>(
  schema: Schema,
  preset: z.output<Schema>,
): Setting<Schema> {
  return { schema, preset };
}

/** Every stored setting, with its default. Null leaves the choice to the host. */
const SETTINGS = {
  name: setting(z.string().min(1).max(100).nullable(), null),
  host: setting(z.string().min(1), '127.0.0.1'),
  port: setting(port, 7878),
  api_key: setting(z.string().min(1).nullable(), null),
  allow_origin: setting(z.array(origin), []),
  max_queue: setting(z.int().min(0).max(10_000), 64),
  shard: setting(shard.nullable(), null),
  memory: setting(size, '50%'),
  cpu_memory: setting(size.nullable(), null),
  gpu_memory: setting(size.nullable(), null),
  npu_memory: setting(size.nullable(), null),
  unload_after: setting(z.int().min(0), 15),
  threads: setting(z.int().min(1).max(1024).nullable(), null),
  context: setting(z.int().min(2).nullable(), null),
  parallel: setting(z.int().min(1).max(64).nullable(), null),
  prefix_cache: setting(z.boolean(), true),
  speculation: setting(z.boolean(), true),
  device: setting(z.enum(['auto', ...deviceSchema.options]), 'auto'),
  prefill_device: setting(z.enum(['auto', ...deviceSchema.options]), 'auto'),
  prefill_workers: setting(z.enum(['shared', 'separate']), 'shared'),
  adapter: setting(z.string().min(1).nullable(), null),
  kernels: setting(z.enum(['auto', 'runtime']), 'auto'),
  stages: setting(z.int().min(1).max(64), 1),
  max_layers: setting(z.int().min(0).nullable(), null),
  offload: setting(z.enum(['when-needed', 'when-faster']), 'when-needed'),
  worker: setting(z.string().min(1).nullable(), null),
  worker_arg: setting(z.array(z.string()), []),
  provider_library: setting(z.array(z.string().min(1)), []),
  provider_option: setting(z.array(z.string().regex(/^[^=]+=/, 'expected KEY=VALUE')), []),
  contribute: setting(z.enum(['idle', 'schedule', 'always', 'never']), 'idle'),
  idle_minutes: setting(z.int().min(1).max(1440), 3),
  idle_cpu_percent: setting(z.int().min(1).max(100), 25),
  schedule: setting(scheduleSchema, []),
  keep_awake: setting(z.boolean(), false),
  lend_disk: setting(size, '20GiB'),
  lend_upload: setting(absoluteSize.nullable(), null),
  lend_models: setting(z.enum(['any', 'approved']), 'any'),
  approved_model: setting(z.array(modelId).max(64), []),
  lend_run_seconds: setting(z.int().min(1).max(300), 120),
  peer_host: setting(z.string().min(1), '0.0.0.0'),
  peer_port: setting(port.nullable(), null),
  peer: setting(z.array(addressSchema), []),
  discovery: setting(discoverySchema.nullable(), null),
  bootstrap: setting(z.array(addressSchema).max(16), []),
  relay: setting(z.boolean(), true),
  spot_check: setting(z.int().min(0).max(100), 5),
  start_at_login: setting(z.boolean(), false),
  close_to_tray: setting(z.boolean(), true),
  theme: setting(z.enum(['system', 'light', 'dark']), 'system'),
  first_start: setting(z.boolean(), true),
};
export type SettingKey = keyof typeof SETTINGS;
type Column<Name extends 'schema' | 'preset'> = {
  [Key in SettingKey]: (typeof SETTINGS)[Key][Name];
};

function column<Name extends 'schema' | 'preset'>(name: Name): Column<Name> {
  const entries = Object.entries(SETTINGS).map(([key, row]) => [key, row[name]]);
  return Object.fromEntries(entries) as Column<Name>;
}

export const settingsSchema = z.object(column('schema'));
export type Settings = z.infer<typeof settingsSchema>;
export const DEFAULT_SETTINGS: Settings = column('preset');

/** These name a program to run, so no route and no window may set them. */
export const FILE_ONLY_SETTINGS: readonly SettingKey[] = [
  'worker',
  'worker_arg',
  'provider_library',
  'provider_option',
];

export const MEMORY_SETTINGS = ['memory', 'cpu_memory', 'gpu_memory', 'npu_memory'] as const;

export function flagName(key: string): string {
  return `--${key.replaceAll('_', '-')}`;
}
