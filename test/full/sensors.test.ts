import { execFile, execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { promisify } from 'node:util';
import { expect, onTestFinished, test } from 'vitest';
import { X11Input } from '../../src/main/machine/sensors/x11.ts';
import { orSkip } from '../support/available.ts';

test('input is observed on an X display, and a display that goes away does no harm', async (context) => {
  await orSkip(context, () => execFileSync('which', ['Xvfb', 'xdotool']));
  // Always a display of its own, whose mouse nobody else moves.
  const server = spawn('Xvfb', ['-displayfd', '1', '-noreset', '-nolisten', 'tcp']);
  onTestFinished(() => void server.kill());
  const DISPLAY = `:${Number((await once(server.stdout, 'data'))[0])}`;
  const input = new X11Input({ DISPLAY });
  onTestFinished(() => input.close());
  await expect.poll(() => input.idleSeconds(), { timeout: 30_000 }).toBeGreaterThan(0.5);

  const startMs = performance.now();
  await promisify(execFile)('xdotool', ['key', 'a'], { env: { ...process.env, DISPLAY } });
  expect(await input.idleSeconds()).toBeLessThan((performance.now() - startMs) / 1000 + 0.1);
  expect(await new X11Input({ DISPLAY, WAYLAND_DISPLAY: 'w' }).idleSeconds()).toBeUndefined();

  server.kill();
  await once(server, 'exit');
  expect(await input.idleSeconds()).toBeUndefined();
});
