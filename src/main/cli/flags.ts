import { Option, type Command } from 'commander';
import {
  flagName,
  DEFAULT_SETTINGS,
  type SettingKey,
  type Settings,
} from '../../shared/settings.ts';
import { checkSettings } from '../home/settings-file.ts';

interface Flag {
  /** N is a number, BOOL is true or false, and a name that ends in dots can be repeated. */
  readonly value: string;
  readonly help: string;
}

/** Every command that runs a model takes these. Only `serve` and the app take the others. */
const WORKER_FLAGS = {
  memory: { value: 'SIZE', help: 'the most that workers may reserve: 8GiB, 512m, 50%' },
  cpu_memory: { value: 'SIZE', help: 'the most for stages on the CPU' },
  gpu_memory: { value: 'SIZE', help: 'the most for stages on a GPU' },
  npu_memory: { value: 'SIZE', help: 'the most for stages on an NPU' },
  threads: { value: 'N', help: 'threads of each worker; by default one for each core' },
  context: { value: 'N', help: "the longest sequence; by default 8192 or the model's limit" },
  parallel: { value: 'N', help: 'sequences at once; by default up to 4, as memory allows' },
  device: { value: 'DEVICE', help: 'auto, cpu, gpu or npu; a named one never falls back' },
  prefill_device: {
    value: 'DEVICE',
    help: 'where prompts are read: cpu, gpu, npu, or auto for another device only if that is faster',
  },
  prefill_workers: {
    value: 'WHICH',
    help: "shared, or separate for workers of their own, so that prompts don't hold answers up",
  },
  adapter: {
    value: 'ID',
    help: 'of its type, use only this device: its id, its LUID or a part of its name',
  },
  kernels: {
    value: 'WHICH',
    help: "on the CPU, auto runs quantised models with Stagecoach's own; runtime leaves those out",
  },
  stages: { value: 'N', help: "cut this host's share of a model over N workers" },
  max_layers: { value: 'N', help: 'the most layers of one language model held here' },
  offload: {
    value: 'WHEN',
    help: 'whether a model that fits here may go to peers: when-needed or when-faster',
  },
  worker: { value: 'EXE', help: 'use an outside worker' },
  worker_arg: { value: 'ARG..', help: 'an argument of the outside worker' },
  provider_library: { value: 'FILE..', help: "a vendor's plugin provider for ONNX Runtime" },
  provider_option: { value: 'KEY=VALUE..', help: 'an option for plugin providers' },
};

const FLAGS: Record<SettingKey, Flag> = {
  name: { value: 'NAME', help: "what peers call this host; by default the PC's name" },
  host: { value: 'HOST', help: 'the HTTP address' },
  port: { value: 'N', help: 'the HTTP port; 0 takes a free one' },
  api_key: {
    value: 'KEY',
    help: 'the bearer token that clients must send; needed beyond loopback',
  },
  allow_origin: { value: 'ORIGIN..', help: 'a web origin whose pages may use the API; * is any' },
  max_queue: { value: 'N', help: 'the most requests that wait for a slot; further ones get 429' },
  shard: {
    value: 'MODEL:START-END',
    help: 'keep these layers loaded, END included, and open the Meshnet routes',
  },
  ...WORKER_FLAGS,
  unload_after: { value: 'N', help: 'minutes after which an unused model unloads; 0 is never' },
  prefix_cache: {
    value: 'BOOL',
    help: 'keep finished sequences, so that a next turn starts at once',
  },
  speculation: { value: 'BOOL', help: 'draft tokens from the text so far, where that is faster' },
  contribute: { value: 'WHEN', help: 'when to lend: idle, schedule, always or never' },
  idle_minutes: { value: 'N', help: 'minutes without input before the PC counts as idle' },
  idle_cpu_percent: { value: 'N', help: 'it is idle only while other programs use less CPU' },
  schedule: { value: 'SPAN..', help: 'with --contribute schedule: "mon-fri 18:00-08:00"' },
  keep_awake: { value: 'BOOL', help: 'stay awake on mains power while available to peers' },
  lend_disk: { value: 'SIZE', help: "the most disk for peers' models" },
  lend_upload: { value: 'SIZE', help: 'the most that is sent or relayed for peers in a second' },
  lend_models: { value: 'WHICH', help: "run any member's models, or only approved ones" },
  approved_model: { value: 'ID..', help: 'a model to run with --lend-models approved' },
  lend_run_seconds: { value: 'N', help: "the longest that a peer's load or run may take" },
  peer_host: { value: 'HOST', help: 'where links from peers are accepted' },
  peer_port: { value: 'N', help: 'their port; by default 7879, or a free one if that is taken' },
  peer: { value: 'HOST:PORT..', help: 'a peer to dial' },
  discovery: { value: 'HOW', help: "lan, internet or off; by default the founder's choice" },
  bootstrap: { value: 'HOST:PORT..', help: "a node of a rendezvous, in place of the public DHT's" },
  relay: { value: 'BOOL', help: "with a public address, relay for members that can't link" },
  spot_check: { value: 'N', help: "the percentage of peers' sequences that are computed again" },
  start_at_login: { value: 'BOOL', help: 'start the app, in the tray, at login' },
  close_to_tray: { value: 'BOOL', help: 'go on running when the window is closed' },
  theme: { value: 'THEME', help: 'system, light or dark' },
  first_start: { value: 'BOOL', help: 'show the first-start guide' },
};

/** A command's own options may have the same names, as `add --name` does. */
const settingOptions = new WeakMap<Option, SettingKey>();
const isList = (key: SettingKey): boolean => FLAGS[key].value.endsWith('..');

export function addFlags(command: Command, which: 'all' | 'workers'): Command {
  for (const key of Object.keys(which === 'all' ? FLAGS : WORKER_FLAGS) as SettingKey[]) {
    const { value, help } = FLAGS[key];
    const preset = DEFAULT_SETTINGS[key];
    const note = isList(key)
      ? ' (repeatable)'
      : preset === null
        ? ''
        : ` (default: ${String(preset)})`;
    const option = new Option(`${flagName(key)} <${value.replace('..', '')}>`, help + note);
    if (isList(key))
      option.argParser((item, items: string[] | undefined) => [...(items ?? []), item]);
    settingOptions.set(option, key);
    command.addOption(option);
  }
  return command;
}

/** A setting's value from what was typed. Anything that doesn't fit is left for the schema to name. */
export function settingFromText(key: SettingKey, texts: readonly string[]): unknown {
  const [text = ''] = texts;
  if (texts.length === 1 && (text === '' || text === 'null')) return DEFAULT_SETTINGS[key];
  if (isList(key))
    return texts.length === 1 && /^\[(".*")?\]$/s.test(text) ? parseList(text) : texts;
  if (texts.length > 1) return texts.join(' ');
  if (FLAGS[key].value === 'BOOL' && /^(true|false)$/i.test(text)) return /^true$/i.test(text);
  return FLAGS[key].value === 'N' && /^-?\d+$/.test(text) ? Number(text) : text;
}

function parseList(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return [text];
  }
}

/** The settings that a command's flags override. */
export function flagsOf(command: Command): Partial<Settings> {
  const given = command.options.flatMap((option) => {
    const key = settingOptions.get(option);
    const typed = command.getOptionValue(option.attributeName()) as string | string[] | undefined;
    if (key === undefined || typed === undefined) return [];
    return [[key, Array.isArray(typed) ? typed : settingFromText(key, [typed])] as const];
  });
  return checkSettings(Object.fromEntries(given));
}
