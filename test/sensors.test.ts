import { spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import { isOnBattery, linuxSensors, ownProcesses } from '../src/main/machine/sensors/linux.ts';
import { othersCpu, sessionInput } from '../src/main/machine/sensors/sensors.ts';
import { folderWith } from './support/folders.ts';

test("other programs' CPU time leaves out our own processes', also when they are gone", () => {
  let [own, userMs] = [new Map([[1, 5]]), 50_000];
  const core = () => ({ times: { user: userMs, nice: 0, sys: 0, idle: 0, irq: 0 } });
  const read = othersCpu(
    () => own,
    () => [core(), core()],
  );
  const first = read();
  own = new Map(own).set(2, 8);
  userMs += 5_000;
  expect(read() - first).toBe(1);
  own = new Map([[1, 5]]);
  expect(read() - first).toBe(1);
});

test('on Windows, a session whose input is hidden counts as away only while it is locked or closed', async () => {
  let [consoleId, nowMs] = [1, 0];
  let active: { id: number; isLocked: boolean }[] | undefined;
  const idleSeconds = sessionInput(
    { ownId: 1, consoleId: () => consoleId, ownIdleSeconds: () => 7, active: async () => active },
    () => nowMs,
  );
  const later = (sessions: typeof active) => {
    [active, nowMs] = [sessions, nowMs + 100_000];
    return idleSeconds();
  };
  expect(await later(undefined)).toBe(7);
  consoleId = 2;
  expect(await later([{ id: 1, isLocked: false }])).toBe(7);
  expect(await later([{ id: 2, isLocked: false }])).toBeUndefined();
  expect(await later([{ id: 2, isLocked: true }])).toBe(100);
  expect(await later([])).toBe(200);
  expect(await later(undefined)).toBeUndefined();
});

describe.runIf(process.platform === 'linux')('on Linux', () => {
  const battery = { 'BAT0/type': 'Battery\n', 'BAT0/status': 'Discharging\n' };
  const mains = (online: number) => ({ 'AC/type': 'Mains\n', 'AC/online': `${online}\n` });

  test.each([
    ['a PC without a battery', {}, false],
    ['an unplugged laptop', { ...battery, ...mains(0) }, true],
    ['a plugged-in laptop whose battery is being held at 80%', { ...battery, ...mains(1) }, false],
    ['a PC with a wireless mouse', { ...battery, 'BAT0/scope': 'Device\n' }, false],
  ])('the power of %s', (_, files, expected) => {
    expect(isOnBattery(folderWith(files))).toBe(expected);
  });

  test("our own CPU time has a child's child's, and no stranger's", async () => {
    const burn = `while (process.cpuUsage().user < 1e5); console.log(process.pid); process.stdin.resume()`;
    const child = spawn('sh', ['-c', `"$0" -e "${burn}"; true`, process.execPath]);
    onTestFinished(() => void child.stdin.end());
    const pid = Number((await once(child.stdout, 'data'))[0]);
    const own = ownProcesses();
    expect(own.get(pid)).toBeGreaterThan(0.08);
    expect(own.has(process.ppid)).toBe(false);
  });

  /** Sensors that find a script of the test's in place of a system's program. */
  function withProgram(name: string, script: string) {
    const folder = folderWith({ [name]: `#!/bin/sh\nPATH=/usr/bin:/bin\n${script}\n` });
    fs.chmodSync(path.join(folder, name), 0o755);
    return { folder, sensors: linuxSensors({ PATH: folder }) };
  }

  test.each([
    ['echo u 1', true],
    ['echo u 3', true],
    ['echo u 4', false],
    ['exit 1', false],
  ])('a connection of which NetworkManager says "%s" is metered: %s', async (script, expected) => {
    expect(await withProgram('busctl', script).sensors.isMetered!()).toBe(expected);
  });

  test('staying awake lasts until it is released, and is not claimed where it fails', async () => {
    const { folder, sensors } = withProgram(
      'systemd-inhibit',
      'echo "$1" > "$0.log"; shift 3; "$@"',
    );
    const vigil = sensors.keepAwake!();
    const log = path.join(folder, 'systemd-inhibit.log');
    await expect.poll(() => fs.readFileSync(log, 'utf8'), { timeout: 30_000 }).toMatch(/sleep/);
    expect(vigil.isHeld()).toBe(true);
    vigil.release();
    await expect.poll(vigil.isHeld, { timeout: 30_000 }).toBe(false);
    expect(withProgram('other', '').sensors.keepAwake!().isHeld()).toBe(false);
  });

  test('input is not observed without a display', async () => {
    expect(await linuxSensors({}).idleSeconds!()).toBeUndefined();
  });
});
