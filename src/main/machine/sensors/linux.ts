import { execFile, spawn } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { ignore } from '../../../shared/waiting.ts';
import { othersCpu, type Sensors, type Vigil } from './sensors.ts';
import { X11Input } from './x11.ts';

/** USER_HZ, which is the same on every architecture that Node runs on. */
const TICKS_PER_SECOND = 100;
const BUS_TIMEOUT_MS = 2_000;

export function linuxSensors(environment = process.env): Partial<Sensors> {
  const input = new X11Input(environment);
  return {
    idleSeconds: () => input.idleSeconds(),
    isOnBattery: () => isOnBattery('/sys/class/power_supply'),
    isMetered: () => isMetered(environment),
    othersCpuSeconds: othersCpu(ownProcesses),
    keepAwake: () => keepAwake(environment),
    close: () => input.close(),
  };
}

/** Gives an empty text on failure, since devices and processes can vanish while they are read. */
function read(...parts: string[]): string {
  try {
    return fs.readFileSync(path.join(...parts), 'utf8').trim();
  } catch {
    return '';
  }
}

function list(folder: string): string[] {
  try {
    return fs.readdirSync(folder);
  } catch {
    return [];
  }
}

export function isOnBattery(folder: string): boolean {
  // A mouse's battery has the scope "Device".
  const supplies = list(folder).filter((name) => read(folder, name, 'scope') !== 'Device');
  const batteries = supplies.filter((name) => /^(Battery|UPS)$/.test(read(folder, name, 'type')));
  const isPluggedIn = supplies.some(
    (name) => !batteries.includes(name) && Number(read(folder, name, 'online')) > 0,
  );
  return !isPluggedIn && batteries.some((name) => read(folder, name, 'status') === 'Discharging');
}

function isMetered(env: NodeJS.ProcessEnv): Promise<boolean> {
  const service = 'org.freedesktop.NetworkManager';
  const object = '/org/freedesktop/NetworkManager';
  const words = ['--auto-start=no', 'get-property', service, object, service, 'Metered'];
  return new Promise((resolve) => {
    // 1 is metered, and 3 is guessed to be. Without NetworkManager there is no answer.
    execFile('busctl', words, { env, timeout: BUS_TIMEOUT_MS }, (_, answer) =>
      resolve(/^u [13]$/m.test(answer)),
    );
  });
}

export function ownProcesses(): Map<number, number> {
  const seconds = new Map<number, number>();
  const pids = new Set([String(process.pid)]);
  for (const pid of pids) {
    const stat = read('/proc', pid, 'stat');
    // The name in brackets may hold anything. User and system time are fields 14 and 15.
    const [user = 0, system = 0] = stat.slice(stat.lastIndexOf(')')).split(' ').slice(12);
    seconds.set(Number(pid), (Number(user) + Number(system)) / TICKS_PER_SECOND);
    for (const thread of list(`/proc/${pid}/task`)) {
      const children = read('/proc', pid, 'task', thread, 'children').match(/\d+/g);
      for (const child of children ?? []) pids.add(child);
    }
  }
  return seconds;
}

function keepAwake(env: NodeJS.ProcessEnv): Vigil {
  const words = ['--what=idle:sleep', '--who=Stagecoach', '--why=Available for lending'];
  // `cat` ends with its input, so the lock can't outlive a host that is killed.
  const child = spawn('systemd-inhibit', [...words, 'cat'], {
    env,
    stdio: ['pipe', 'ignore', 'ignore'],
  });
  child.on('error', ignore).stdin.on('error', ignore);
  return {
    isHeld: () => child.pid !== undefined && child.exitCode === null && child.signalCode === null,
    release: () => void child.stdin.end(),
  };
}
