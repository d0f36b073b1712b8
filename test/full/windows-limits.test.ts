import fs from 'node:fs';
import net from 'node:net';
import path from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { stageModules } from '../../scripts/package/modules.ts';
import { windowsNode } from '../../scripts/package/node-binary.ts';
import { MIB } from '../../src/shared/sizes.ts';
import { orSkip } from '../support/available.ts';
import { newFolder, ROOT } from '../support/folders.ts';
import { openWine, windowsPath, wineVersion } from '../support/wine.ts';

// Wine takes a job's memory limit, but does not enforce it.
test("under Wine, a worker runs in a job, and only this account's connection is taken for a worker's", async (context) => {
  await orSkip(context, wineVersion);
  const app = newFolder();
  await stageModules(app, { platform: 'win32', arch: 'x64' });
  for (const name of ['dist', 'package.json'])
    fs.cpSync(path.join(ROOT, name), path.join(app, name), { recursive: true });
  const [node, script] = ['node.exe', 'main.js'].map((name) => path.join(app, name));
  fs.copyFileSync((await windowsNode('x64')).file, node);
  fs.copyFileSync(path.join(ROOT, 'test/support/windows-limits-main.js'), script);

  const program = (await openWine()).start(node, [windowsPath(script)]);
  await expect.poll(() => program.stdout() + program.stderr(), { timeout: 300_000 }).toMatch('\n');
  expect(program.stderr()).toBe('');
  const { committedBytes, port } = JSON.parse(program.stdout());
  expect(committedBytes).toBeGreaterThan(10 * MIB);
  // To Wine, this process is one that it can't open.
  const stranger = net.connect(port, '127.0.0.1').on('error', () => {});
  onTestFinished(() => void stranger.destroy());
  expect((await program.ended()).stdout).toContain('{"isRefused":true}');
});
