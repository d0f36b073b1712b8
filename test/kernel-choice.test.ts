// Which kernels a stage gets, what it reserves for them, and what happens when ours don't work.
import fs from 'node:fs';
import path from 'node:path';
import { describe, expect, test } from 'vitest';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { json, serveFrom } from './support/cli.ts';
import { newFolder, ROOT } from './support/folders.ts';
import { homeWithTiny, openHost, openLender } from './support/host.ts';
import { answer, eventually, requester } from './support/network.ts';
import { tinyLlama } from './support/tiny-llama.ts';

const OURS = instructionSet();
const cacheBytes = ({ memory }) => memory.reservations[0].items.cache_bytes;
/** Six layers, keys and values of two heads of 16 floats, 1,024 tokens and four slots. */
const FLOAT32_CACHE_BYTES = 6 * 2 * 2 * 16 * 4 * 1024 * 4;

describe.runIf(OURS)('the setting', () => {
  test('reloads a quantised model, whose reservation follows', async () => {
    const a = await openHost({}, { home: await homeWithTiny('int4') });
    expect((await a.call('load', { model: 'tiny' })).stages).toMatchObject([{ kernels: OURS }]);
    expect(cacheBytes(await a.status())).toBe(FLOAT32_CACHE_BYTES / 2);
    await a.call('config_set', { key: 'kernels', value: 'runtime' });
    await answer(a);
    const status = await a.status();
    expect(status).toMatchObject({ stages: [{ kernels: 'runtime' }], notices: [] });
    expect(cacheBytes(status)).toBe(FLOAT32_CACHE_BYTES);
  });

  test('leaves a float32 model with the runtime', async () => {
    const a = await openHost({}, { home: await homeWithTiny() });
    await a.call('load', { model: 'tiny' });
    const status = await a.status();
    expect(status.stages).toMatchObject([{ kernels: 'runtime' }]);
    expect(cacheBytes(status)).toBe(FLOAT32_CACHE_BYTES);
  });

  test.each([
    ['auto', 'runtime'],
    ['runtime', 'auto'],
  ] as const)('may be %s here and %s on a lender, which passes its check', async (own, lent) => {
    const a = await requester({ kernels: own, spot_check: 100 }, 'int4');
    await openLender(a, { kernels: lent });
    await answer(a);
    const { stages } = (await a.status()).routes[0];
    for (const { peer, layers, kernels } of stages.filter(({ layers }) => layers))
      expect(kernels, String(layers)).toBe((peer ? lent : own) === 'auto' ? OURS : 'runtime');
    await eventually(() => a.host.network.peers()).toMatchObject([{ checks_passed: 1 }]);
    const [{ advert }] = await a.lenders();
    expect('with_kernels' in advert.devices[0]).toBe(lent === 'auto');
  });
});

/** A host that runs from a copy of the installation, whose library a test can damage. */
async function installed(damage: (library: string) => void, ...flags: string[]) {
  const root = newFolder();
  for (const name of ['dist', 'package.json', 'resources/kernels'])
    fs.cpSync(path.join(ROOT, name), path.join(root, name), { recursive: true });
  fs.symlinkSync(path.join(ROOT, 'node_modules'), path.join(root, 'node_modules'));
  const library = path.join(root, 'resources/kernels/linux-x64.so');
  damage(library);
  const { folder: home } = await homeWithTiny('int4');
  await serveFrom(root, home, ...flags);
  const ask = async () => {
    await json(home, 'complete', 'tiny', 'Hello', '--max-tokens', '4');
    return json(home, 'status');
  };
  return { library, home, ask };
}

const replacing = (from: Uint8Array, to: Uint8Array) => (library: string) => {
  const bytes = fs.readFileSync(library);
  for (let at; (at = bytes.indexOf(from)) >= 0;) bytes.set(to, at);
  fs.writeFileSync(library, bytes);
};
const float = (value: number) => new Uint8Array(Float32Array.of(value).buffer);
/** `vzeroupper`, which ends every vector function, becomes `ud2`. */
const illegal = replacing(Buffer.from('c5f877', 'hex'), Buffer.from('0f0b90', 'hex'));

describe.runIf(OURS && process.platform === 'linux' && process.arch === 'x64')(
  'the runtime takes over',
  () => {
    test.each([
      ['is missing', fs.rmSync, /no such file/],
      ['is cut short', (library) => fs.truncateSync(library, 20_000), /cut short/],
      ['rounds activations to three levels', replacing(float(127), float(1)), /wrong results/],
      ['has an instruction that the processor lacks', illegal, /SIGILL/],
    ])('from a library that %s', async (_, damage, cause) => {
      const { home, ask } = await installed(damage);
      const status = await ask();
      expect(status.stages).toMatchObject([{ kernels: 'runtime' }]);
      expect(cacheBytes(status)).toBe(FLOAT32_CACHE_BYTES);
      expect(status.notices).toMatchObject([{ text: expect.stringMatching(cause) }]);
      const { kernels } = await json(home, 'devices');
      expect(kernels).toEqual({ name: 'runtime', reason: expect.stringMatching(cause) });
    });

    test('and an import gives the same model without the library', async () => {
      const { home } = await installed(fs.rmSync);
      await json(home, 'add', tinyLlama(), '--quantize', 'int4', '--name', 'again');
      const { models } = JSON.parse(fs.readFileSync(path.join(home, 'models.json'), 'utf8'));
      expect(models).toMatchObject([{}, { id: models[0].id }]);
    });

    test('with fewer slots, if the memory was planned for ours', async () => {
      const a = await openHost({}, { home: await homeWithTiny('int4') });
      await a.call('load', { model: 'tiny' });
      const { reserved_bytes: bytes } = (await a.status()).memory;
      const { ask } = await installed(illegal, '--memory', String(bytes));
      const status = await ask();
      expect(status.stages).toMatchObject([{ kernels: 'runtime' }]);
      expect(cacheBytes(status)).toBeLessThan(FLOAT32_CACHE_BYTES);
    });

    test('for a model that no longer loads with ours, after they have passed the gate', async () => {
      const { library, home, ask } = await installed(() => {});
      expect(await ask()).toMatchObject({ stages: [{ kernels: OURS }], notices: [] });
      await json(home, 'unload', 'tiny');
      fs.rmSync(library);
      const status = await ask();
      expect(status.stages).toMatchObject([{ kernels: 'runtime' }]);
      expect(cacheBytes(status)).toBe(FLOAT32_CACHE_BYTES);
      expect(status.notices).toMatchObject([
        { text: expect.stringMatching(/"tiny" did not load/) },
      ]);
    });
  },
);
