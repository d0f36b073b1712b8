import { spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { httpBridge } from '../src/shared/http-bridge.ts';
import { isAlive } from './support/cli.ts';
import { folderWith, newFolder, ROOT } from './support/folders.ts';

/** ELECTRON_OVERRIDE_DIST_PATH is always set, so nothing is downloaded. */
function start(variables: Record<string, string>) {
  const home = newFolder();
  const child = spawn(
    process.execPath,
    [path.join(ROOT, 'scripts/start.js'), '--home', home, '--port', '0'],
    { env: { ...process.env, ELECTRON_OVERRIDE_DIST_PATH: newFolder(), ...variables } },
  );
  let output = '';
  for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (output += text));
  const exited = once(child, 'exit');
  const stop = () => (child.kill(), exited);
  onTestFinished(async () => void (await stop()));
  const waitFor = async (pattern: RegExp) => {
    await expect.poll(() => output, { timeout: 60_000 }).toMatch(pattern);
    return pattern.exec(output)!.slice(1) as [string, string];
  };
  return { home, stop, waitFor };
}

function electronThat(script: string) {
  const folder = folderWith({ electron: `#!/bin/sh\n${script}\n` });
  fs.chmodSync(path.join(folder, 'electron'), 0o755);
  return { DISPLAY: ':0', ELECTRON_OVERRIDE_DIST_PATH: folder };
}

const ADDRESS = /UI: +(\S+)\/#token=(\w+)\n/;
const onLinux = test.runIf(process.platform === 'linux');

test("without Electron's binary, it says so and serves the UI until it is ended", async () => {
  const { stop, waitFor } = start({ DISPLAY: ':0' });
  await waitFor(/ELECTRON_OVERRIDE_DIST_PATH has no .*\nServing the same UI instead/);
  const [url, token] = await waitFor(ADDRESS);
  const page = await (await fetch(url)).text();
  expect(page).toContain('<title>Stagecoach</title>');
  const script = await fetch(new URL(/<script[^>]* src="(.+?)"/.exec(page)![1]!, url));
  expect(script.headers.get('content-type')).toContain('javascript');
  expect(await httpBridge(url, token)('models', {})).toEqual([]);
  await stop();
  await expect(fetch(url)).rejects.toThrow();
});

onLinux('without a display, it says so and serves the UI', async () => {
  const { waitFor } = start({ DISPLAY: '', WAYLAND_DISPLAY: '' });
  await waitFor(/^There is no display\./m);
  expect((await fetch((await waitFor(ADDRESS))[0])).status).toBe(200);
});

onLinux('when Electron fails to start, it says so and serves the UI', async () => {
  const { waitFor } = start(electronThat('exit 127'));
  await waitFor(/Electron did not start \(exit code 127\)/);
  expect((await fetch((await waitFor(ADDRESS))[0])).status).toBe(200);
});

onLinux('Electron gets the arguments and a plain Node, and ends with the script', async () => {
  const { home, stop, waitFor } = start(
    electronThat('echo "$$ $STAGECOACH_NODE $*"; exec sleep 100'),
  );
  const [pid, words] = await waitFor(/^(\d+) (.*)\n/);
  const sandbox = process.getuid!() === 0 ? ' --no-sandbox' : '';
  expect(words).toBe(`${process.execPath}${sandbox} ${ROOT} --home ${home} --port 0`);
  await stop();
  expect(isAlive(Number(pid))).toBe(false);
});
