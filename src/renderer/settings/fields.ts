import { StagecoachError } from '../../shared/errors.ts';
import {
  DEFAULT_SETTINGS,
  settingsSchema,
  type SettingKey,
  type Settings,
} from '../../shared/settings.ts';

export const LENDING_MODES: Record<Settings['contribute'], string> = {
  idle: 'When I’m away',
  schedule: 'On a schedule',
  always: 'Always',
  never: 'Never',
};

export const DEVICE_CHOICES: Record<Settings['device'], string> = {
  auto: 'Automatic',
  cpu: 'CPU',
  gpu: 'GPU',
  npu: 'NPU',
};

interface Field {
  readonly label: string;
  readonly help: string;
  /** How it is typed. Switches, and the settings that have a control of their own, have none. */
  readonly kind?: 'text' | 'number' | 'list' | 'secret';
  /** What an empty field means, where the default is null or empty. */
  readonly placeholder?: string;
  /** Labels by value. The empty value is null. */
  readonly choices?: Readonly<Record<string, string>>;
}

const limit = (label: string): Field => ({ label, help: 'The memory limit.' });

/** Every setting, by the section that shows it and in the order shown. */
export const SECTIONS = {
  App: {
    theme: {
      label: 'Theme',
      help: 'Light or dark colours.',
      choices: { system: 'System', light: 'Light', dark: 'Dark' },
    },
    start_at_login: { label: 'Start at login', help: 'In the tray, ready to lend.' },
    close_to_tray: { label: 'Close to the tray', help: 'Go on running when the window is closed.' },
    first_start: {
      label: 'First-start guide',
      help: 'Go through devices, memory, a model and a network again.',
    },
  },
  Lending: {
    contribute: {
      label: 'When to lend',
      help: 'Lent work runs at low priority.',
      choices: LENDING_MODES,
    },
    schedule: {
      label: 'Weekly schedule',
      help: 'The hours for “On a schedule”, in this PC’s time.',
    },
    idle_minutes: {
      label: 'Away after',
      help: 'Minutes without keyboard or mouse input.',
      kind: 'number',
    },
    idle_cpu_percent: {
      label: 'Busy above',
      help: 'Lend only while other programs use less than this percentage of the CPU.',
      kind: 'number',
    },
    keep_awake: {
      label: 'Stay awake on mains',
      help: 'No sleep while it can lend. The screen still turns off.',
    },
    lend_disk: {
      label: 'Disk cap',
      help: 'The most that peers’ models, and what is compiled for them, may take.',
      kind: 'text',
    },
    lend_upload: {
      label: 'Upload cap',
      help: 'Weights sent and traffic relayed for peers in a second, such as 5 MiB.',
      kind: 'text',
      placeholder: 'No cap',
    },
    lend_models: {
      label: 'Models to run for peers',
      help: 'Approve them under Network. Those that you share yourself always count.',
      choices: { any: 'Any member’s', approved: 'Only approved' },
    },
    approved_model: {
      label: 'Approved models',
      help: 'Their ids, with commas between them.',
      kind: 'list',
      placeholder: 'None',
    },
    lend_run_seconds: {
      label: 'Longest run',
      help: 'Seconds after which a peer’s load or run is ended.',
      kind: 'number',
    },
  },
  Memory: {
    memory: limit('Whole PC'),
    cpu_memory: limit('CPU'),
    gpu_memory: limit('GPU'),
    npu_memory: limit('NPU'),
    unload_after: {
      label: 'Unload after',
      help: 'Minutes until an unused model gives its memory back. 0 is never.',
      kind: 'number',
    },
  },
  'Running models': {
    device: {
      label: 'Device',
      help: 'Automatic takes the fastest that passes. A named one never falls back.',
      choices: DEVICE_CHOICES,
    },
    prefill_device: {
      label: 'Device for prompts',
      help: 'Where prompts are read. Automatic takes another device than for the answer only if that is faster.',
      choices: DEVICE_CHOICES,
    },
    prefill_workers: {
      label: 'Workers for prompts',
      help: 'With separate ones, a long prompt doesn’t hold up running answers. They take more memory.',
      choices: { shared: 'Shared', separate: 'Separate' },
    },
    adapter: { label: 'Adapter', help: 'Of several GPUs or NPUs, the only one to use.' },
    kernels: {
      label: 'CPU kernels',
      help: 'Automatic runs quantised models with Stagecoach’s own, which are faster and need less memory.',
      choices: { auto: 'Automatic', runtime: 'ONNX Runtime’s' },
    },
    context: {
      label: 'Context',
      help: 'The longest sequence, in tokens. Automatic is 8,192, or the model’s own limit if that is less.',
      kind: 'number',
      placeholder: 'Automatic',
    },
    parallel: {
      label: 'Sequences at once',
      help: 'Automatic is up to 4, as memory allows.',
      kind: 'number',
      placeholder: 'Automatic',
    },
    prefix_cache: {
      label: 'Reuse earlier turns',
      help: 'A chat goes on without being read again. It takes no further reservation.',
    },
    speculation: {
      label: 'Draft tokens',
      help: 'Checks several likely tokens in one step. Faster where an answer repeats its prompt, above all over a network.',
    },
    threads: {
      label: 'Threads',
      help: 'Threads of each worker. Automatic is one for each core.',
      kind: 'number',
      placeholder: 'Automatic',
    },
    stages: {
      label: 'Workers for a model',
      help: 'This PC’s share of a model is cut over this many workers.',
      kind: 'number',
    },
    max_layers: {
      label: 'Most layers here',
      help: 'The most layers of one language model that this PC runs. Peers run the rest.',
      kind: 'number',
      placeholder: 'All that fit',
    },
    offload: {
      label: 'Use peers',
      help: 'Whether a shared model that fits this PC may run on others. A peer can work out the text that it computes.',
      choices: { 'when-needed': 'When needed', 'when-faster': 'When faster' },
    },
  },
  API: {
    host: {
      label: 'Address',
      help: '127.0.0.1 serves this PC alone. Any other needs a key.',
      kind: 'text',
    },
    port: { label: 'Port', help: '0 takes a free one.', kind: 'number' },
    api_key: {
      label: 'API key',
      help: 'Once it is set, every client must send it as a bearer token, also on this PC.',
      kind: 'secret',
      placeholder: 'None',
    },
    allow_origin: {
      label: 'Allowed web origins',
      help: 'Sites whose pages may use the API, such as http://localhost:3000, with commas between them.',
      kind: 'list',
      placeholder: 'None',
    },
    shard: {
      label: 'Meshnet shard',
      help: 'MODEL:START-END keeps these layers loaded, END included, and serves them at /forward.',
      kind: 'text',
      placeholder: 'None',
    },
    max_queue: {
      label: 'Waiting requests',
      help: 'When this many wait, further clients are told to try again later.',
      kind: 'number',
    },
  },
  'Links to peers': {
    name: {
      label: 'Name',
      help: 'What peers call this PC.',
      kind: 'text',
      placeholder: 'The PC’s own name',
    },
    discovery: {
      label: 'Discovery',
      help: 'Where to look for members. When off, only known addresses are dialled.',
      choices: { '': 'As invited', lan: 'This building', internet: 'Anywhere', off: 'Off' },
    },
    bootstrap: {
      label: 'Own rendezvous',
      help: 'HOST:PORT of a server that runs one. Without it, “Anywhere” uses public nodes.',
      kind: 'list',
      placeholder: 'As invited',
    },
    relay: {
      label: 'Relay for members',
      help: 'If this PC has a public address, pass traffic between members that can’t link.',
    },
    spot_check: {
      label: 'Spot checks',
      help: 'The percentage of peers’ answers that are computed again. 0 is none.',
      kind: 'number',
    },
    peer: {
      label: 'Peers to dial',
      help: 'HOST:PORT, with commas between them.',
      kind: 'list',
      placeholder: 'None',
    },
    peer_host: {
      label: 'Address for links',
      help: '0.0.0.0 accepts them on every network of this PC.',
      kind: 'text',
    },
    peer_port: {
      label: 'Port for links',
      help: 'Automatic is 7879, or a free one if that is taken.',
      kind: 'number',
      placeholder: 'Automatic',
    },
  },
  Programs: {
    provider_library: {
      label: 'Provider libraries',
      help: 'Vendors’ plugins for ONNX Runtime.',
      placeholder: 'FILE…',
    },
    provider_option: {
      label: 'Provider options',
      help: 'Given to those providers.',
      placeholder: 'KEY=VALUE…',
    },
    worker: {
      label: 'Outside worker',
      help: 'A program that runs stages in place of Stagecoach’s own.',
      placeholder: 'EXE',
    },
    worker_arg: {
      label: 'Its arguments',
      help: 'Given to the outside worker.',
      placeholder: '-- ARG…',
    },
  },
} satisfies Record<string, Partial<Record<SettingKey, Field>>>;

export const FIELDS: Record<SettingKey, Field> = {
  ...SECTIONS.App,
  ...SECTIONS.Lending,
  ...SECTIONS.Memory,
  ...SECTIONS['Running models'],
  ...SECTIONS.API,
  ...SECTIONS['Links to peers'],
  ...SECTIONS.Programs,
};

/** A setting's value from what was typed for it. An empty field is the default. */
export function valueOfText<Key extends SettingKey>(key: Key, typed: string): Settings[Key] {
  const text = typed.trim();
  if (text === '') return DEFAULT_SETTINGS[key];
  const { kind, label } = FIELDS[key];
  const refuse = (reason: string): never => {
    const message = `${label} can’t be "${text}": ${reason}.`;
    throw new StagecoachError(
      'invalid_setting',
      message,
      'Correct it, or empty it for the default.',
    );
  };
  if (kind === 'number' && !/^-?\d+$/.test(text)) refuse('expected a whole number');
  const list = text.split(/[\s,;]+/).filter((item) => item !== '');
  const parsed = settingsSchema.shape[key].safeParse(
    kind === 'number' ? Number(text) : kind === 'list' ? list : text,
  );
  return parsed.success
    ? (parsed.data as Settings[Key])
    : refuse(parsed.error.issues[0]?.message.replace(/^[\w ]+: /, '') ?? '');
}
