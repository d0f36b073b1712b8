import fs from 'node:fs';
import net from 'node:net';
import path from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { stageModules } from '../../scripts/package/modules.ts';
import { windowsNode } from '../../scripts/package/node-binary.ts';
import { composeForKernels } from '../../src/main/models/lower/for-device.ts';
import { layoutOnWire } from '../../src/shared/protocol/messages.ts';
import { MIB } from '../../src/shared/sizes.ts';
import { orSkip } from '../support/available.ts';
import { folderWith, newFolder, ROOT } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { HYBRIDS, tinyCheckpoint } from '../support/tiny-checkpoint.ts';
import { openWine, windowsPath, wineVersion, type Wine } from '../support/wine.ts';

let prepared: Promise<{ app: string; wine: Wine }> | undefined;

async function prepare() {
  const app = newFolder();
  await stageModules(app, { platform: 'win32', arch: 'x64' });
  for (const name of ['dist', 'package.json', 'resources/kernels'])
    fs.cpSync(path.join(ROOT, name), path.join(app, name), { recursive: true });
  fs.copyFileSync((await windowsNode('x64')).file, path.join(app, 'node.exe'));
  return { app, wine: await openWine() };
}

/** Starts a script of test/support with Windows' Node, beside the built program. */
async function startUnderWine(name: string, ...files: string[]) {
  const { app, wine } = await (prepared ??= prepare());
  const script = path.join(app, name);
  fs.copyFileSync(path.join(ROOT, 'test/support', name), script);
  return wine.start(path.join(app, 'node.exe'), [script, ...files].map(windowsPath));
}

// Wine takes a job's memory limit, but does not enforce it.
test("under Wine, a worker runs in a job, and only this account's connection is taken for a worker's", async (context) => {
  await orSkip(context, wineVersion);
  const program = await startUnderWine('windows-limits-main.js');
  await expect.poll(() => program.stdout() + program.stderr(), { timeout: 300_000 }).toMatch('\n');
  expect(program.stderr()).toBe('');
  const { committedBytes, port } = JSON.parse(program.stdout());
  expect(committedBytes).toBeGreaterThan(10 * MIB);
  // To Wine, this process is one that it can't open.
  const stranger = net.connect(port, '127.0.0.1').on('error', () => {});
  onTestFinished(() => void stranger.destroy());
  expect((await program.ended()).stdout).toContain('{"isRefused":true}');
});

test('under Wine, state passes between two workers through shared memory', async (context) => {
  await orSkip(context, wineVersion);
  const { host, call } = await openHost();
  const source = folderWith(tinyCheckpoint(HYBRIDS.qwen3_5));
  const { manifest } = await host.store.model(
    (await call('add', { source, quantize: 'int8' })).name,
  );
  const { blobs } = host.store;
  const part = { start: 0, end: manifest.blocks.length, context: 128, slots: 1 };
  const { graphs, layout } = await composeForKernels(blobs, manifest, part);
  const weights = windowsPath(blobs.folder);
  const body = { weights_dir: weights, decoder: layoutOnWire(layout), kernels: 'avx2' };
  const graph = Buffer.from(graphs[0]).toString('base64');
  const file = path.join(newFolder(), 'stage.json');
  fs.writeFileSync(file, JSON.stringify({ body, graph, input: manifest.token_input }));

  const { stdout, stderr } = await (
    await startUnderWine('windows-hand-over-main.js', file)
  ).ended();
  expect(stderr).toBe('');
  expect(JSON.parse(stdout)).toEqual({ isSame: true, isAllShared: true });
});
