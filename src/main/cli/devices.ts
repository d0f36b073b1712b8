import fs from 'node:fs';
import path from 'node:path';
import { Argument, InvalidArgumentError } from 'commander';
import { formatFraction, type DeviceList, type DoctorReport } from '../../shared/devices.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { deviceSchema, type Device } from '../../shared/protocol/providers.ts';
import type { ModelSummary } from '../../shared/status.ts';
import {
  describeDevice,
  describeOffersAndProblems,
  withoutUserFolder,
} from '../host/doctor-text.ts';
import { addFlags } from './flags.ts';
import type { CommandKit } from './kit.ts';
import { describeMemory } from './reports.ts';
import { withHost, type Context } from './session.ts';

function describeDevices(list: DeviceList): string {
  const devices = list.devices.map((device) => describeDevice(device, list.kernels));
  return [...devices, ...describeOffersAndProblems(list)].join('\n');
}

export function toFraction(text: string): number {
  const [, digits, sign] = /^(\d*\.?\d+)\s*(%?)$/.exec(text.trim()) ?? [];
  const fraction = Number(sign ? `${digits ?? ''}e-2` : digits);
  if (fraction <= 1) return fraction;
  throw new InvalidArgumentError('Give a share of up to 100%, such as 90% or 0.9.');
}

function describePins({ name, pins }: ModelSummary): string {
  const lines = Object.entries(pins).map(
    ([stage, { device = 'any device', min_fraction_on_target: least }]) =>
      `${stage}: ${device}${least === undefined ? '' : `, with at least ${formatFraction(least)} on it`}`,
  );
  return lines.join('\n') || `No stage of ${name} is pinned.`;
}

async function doctor(
  context: Context,
  { model, output }: { model?: string; output?: string },
): Promise<void> {
  const { home, terminal } = context;
  const file = output === undefined ? undefined : path.resolve(output);
  // The test may take many minutes, so a wrong path is told first.
  if (file !== undefined && !canBeFile(file)) {
    const remedy = 'Give --output the name of a file in a folder that exists.';
    throw new StagecoachError('invalid_request', `The report can't be saved as "${file}".`, remedy);
  }
  await withHost(context, 'none', async (call) => {
    const report = await call('doctor', { model });
    const text = `${report.text}\n`;
    terminal.result(report, report.text);
    await fs.promises.writeFile(home.path('doctor.txt'), text);
    if (file !== undefined)
      await fs.promises.writeFile(file, /\.json$/i.test(file) ? asJson(report) : text);
    terminal.log(`The report is in ${file ?? home.path('doctor.txt')}`);
    // A refused accelerator is a finding. Without the CPU, nothing runs.
    const cpu = report.devices.find(({ ep }) => ep === 'cpu');
    const checks = cpu && [...cpu.checks, ...cpu.real_size];
    if (!checks?.every(({ passed, tested }) => passed || !tested)) process.exitCode = 1;
  });
}

/** A saved report is passed on. So, like the text, it leaves out the user's name, which a plugin's path has. */
function asJson(report: DoctorReport): string {
  const hide = (_key: string, value: unknown): unknown =>
    typeof value === 'string' ? withoutUserFolder(value) : value;
  return `${JSON.stringify(report, hide, 2)}\n`;
}

function canBeFile(file: string): boolean {
  const isFolder = (entry: string): boolean =>
    fs.existsSync(entry) && fs.statSync(entry).isDirectory();
  return isFolder(path.dirname(file)) && !isFolder(file);
}

/** The commands about devices and their memory. */
export function addDeviceCommands({ program, terminal, define, context, ask }: CommandKit): void {
  const devices = addFlags(
    define(program, 'devices', "list this PC's CPU, GPUs and NPUs"),
    'workers',
  );
  devices.action(() => ask('devices', { refresh: true }, describeDevices));
  define(devices, 'install <PROVIDER>', "download a vendor's NPU provider").action((name: string) =>
    ask('provider_install', { name }, describeDevices),
  );
  define(devices, 'remove <PROVIDER>', 'delete a provider that Stagecoach has downloaded').action(
    (name: string) => ask('provider_remove', { name }, describeDevices),
  );

  addFlags(define(program, 'doctor', 'test and time every device, and write a report'), 'workers')
    .option('--model <NAME>', 'time this stored model, in place of a made-up layer')
    .option('--output <FILE>', 'save the report there too; as JSON if FILE ends in .json')
    .action((options: { model?: string; output?: string }) => doctor(context(), options));

  define(program, 'pin <MODEL>', 'tie a stage to a device; auto takes the pin away')
    .addArgument(new Argument('<DEVICE>').choices(['auto', ...deviceSchema.options]))
    .option('--stage <NAME>', 'as "load" shows it; not needed for a model of one stage', '')
    .option(
      '--min-fraction <F>',
      'how much of it a GPU or NPU must take, as 90% or 0.9',
      toFraction,
    )
    .action(
      (
        model: string,
        named: Device | 'auto',
        { stage, minFraction }: { stage: string; minFraction?: number },
      ) => {
        const device = named === 'auto' ? undefined : named;
        return ask(
          'pin',
          { model, stage, device, min_fraction_on_target: minFraction },
          describePins,
        );
      },
    );

  const memory = define(program, 'memory', 'show the limits, and each reservation with its items');
  memory.action(() =>
    withHost(context(), 'none', async (call) => {
      const status = await call('status', {});
      terminal.result(status.memory, describeMemory(status.memory));
    }),
  );
  define(memory, 'release <ID>', 'unload what holds a reservation').action((reservation: string) =>
    ask('release', { reservation }, ({ released }) =>
      released.map(({ owner }) => `Released ${owner}.`).join('\n'),
    ),
  );
}
