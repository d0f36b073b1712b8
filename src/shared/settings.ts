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

export const addressSchema = z
  .string()
  .max(300)
  .refine((text) => parseAddress(text) !== undefined, 'expected HOST:PORT');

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

/** Every stored setting. Null leaves the choice to the host. */
export const settingsSchema = z.object({
  name: z.string().min(1).max(100).nullable(),
  host: z.string().min(1),
  port,
  api_key: z.string().min(1).nullable(),
  allow_origin: z.array(
    z
      .string()
      .refine(
        (text) => text === '*' || parseOrigin(text) !== undefined,
        'expected an origin such as http://localhost:3000, or *',
      ),
  ),
  max_queue: z.int().min(0).max(10_000),
  shard: z
    .string()
    .refine(
      (text) => parseShard(text) !== undefined,
      'expected MODEL:START-END, with START at most END',
    )
    .nullable(),
  memory: size,
  cpu_memory: size.nullable(),
  gpu_memory: size.nullable(),
  npu_memory: size.nullable(),
  unload_after: z.int().min(0),
  threads: z.int().min(1).max(1024).nullable(),
  context: z.int().min(2).nullable(),
  parallel: z.int().min(1).max(64).nullable(),
  prefix_cache: z.boolean(),
  speculation: z.boolean(),
  device: z.enum(['auto', ...deviceSchema.options]),
  adapter: z.string().min(1).nullable(),
  stages: z.int().min(1).max(64),
  max_layers: z.int().min(0).nullable(),
  offload: z.enum(['when-needed', 'when-faster']),
  worker: z.string().min(1).nullable(),
  worker_arg: z.array(z.string()),
  provider_library: z.array(z.string().min(1)),
  provider_option: z.array(z.string().regex(/^[^=]+=/, 'expected KEY=VALUE')),
  contribute: z.enum(['idle', 'schedule', 'always', 'never']),
  idle_minutes: z.int().min(1).max(1440),
  idle_cpu_percent: z.int().min(1).max(100),
  schedule: scheduleSchema,
  keep_awake: z.boolean(),
  lend_disk: size,
  lend_upload: size
    .refine((text) => !text.includes('%'), 'expected a size such as 10MB')
    .nullable(),
  lend_models: z.enum(['any', 'approved']),
  approved_model: z
    .array(z.string().regex(/^[0-9a-f]{64}$/, "expected a model's whole id"))
    .max(64),
  lend_run_seconds: z.int().min(1).max(300),
  peer_host: z.string().min(1),
  peer_port: port.nullable(),
  peer: z.array(addressSchema),
  discovery: discoverySchema.nullable(),
  bootstrap: z.array(addressSchema).max(16),
  relay: z.boolean(),
  spot_check: z.int().min(0).max(100),
  start_at_login: z.boolean(),
  close_to_tray: z.boolean(),
  theme: z.enum(['system', 'light', 'dark']),
  first_start: z.boolean(),
});
export type Settings = z.infer<typeof settingsSchema>;
export type SettingKey = keyof Settings;

export const DEFAULT_SETTINGS: Settings = {
  name: null,
  host: '127.0.0.1',
  port: 7878,
  api_key: null,
  allow_origin: [],
  max_queue: 64,
  shard: null,
  memory: '50%',
  cpu_memory: null,
  gpu_memory: null,
  npu_memory: null,
  unload_after: 15,
  threads: null,
  context: null,
  parallel: null,
  prefix_cache: true,
  speculation: true,
  device: 'auto',
  adapter: null,
  stages: 1,
  max_layers: null,
  offload: 'when-needed',
  worker: null,
  worker_arg: [],
  provider_library: [],
  provider_option: [],
  contribute: 'idle',
  idle_minutes: 3,
  idle_cpu_percent: 25,
  schedule: [],
  keep_awake: false,
  lend_disk: '20GiB',
  lend_upload: null,
  lend_models: 'any',
  approved_model: [],
  lend_run_seconds: 120,
  peer_host: '0.0.0.0',
  peer_port: null,
  peer: [],
  discovery: null,
  bootstrap: [],
  relay: true,
  spot_check: 5,
  start_at_login: false,
  close_to_tray: true,
  theme: 'system',
  first_start: true,
};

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
