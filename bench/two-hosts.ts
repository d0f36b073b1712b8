// A batch on two hosts with a core each, against the same batch on one of them.
import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import sharp from 'sharp';
import { Home } from '../src/main/home/home.ts';
import { packagePath } from '../src/main/programs/installation.ts';
import type { Bridge } from '../src/shared/bridge.ts';
import { httpBridge } from '../src/shared/http-bridge.ts';
import { at, sum } from '../src/shared/lists.ts';
import { atLeast, comparePairs, joinFigures, spreadOf, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { readOfProcess, untilChildrenRest } from './process-tree.ts';
import { startServer, type Server } from './server.ts';
import { stagecoach } from './stagecoach-engine.ts';

const LINK_TIMEOUT_MS = 60_000;
const PHOTO = { width: 640, height: 480, channels: 3, background: 'black' } as const;

interface Kind {
  readonly title: string;
  readonly source: string;
  readonly count: number;
  /** Resolves with the batch's input. */
  readonly write: (folder: string, count: number) => string | Promise<string>;
}

export const KINDS: readonly Kind[] = [
  { title: 'ResNet-50, photos/s', source: 'microsoft/resnet-50', count: 500, write: writePhotos },
  {
    title: 'MiniLM, sentences/s',
    source: 'sentence-transformers/all-MiniLM-L6-v2',
    count: 6000,
    write: writeSentences,
  },
];

/** Blurred noise makes a JPEG file of about a photo's size. */
async function writePhotos(folder: string, count: number): Promise<string> {
  const noise = { type: 'gaussian', mean: 128, sigma: 60 } as const;
  const photo = await sharp({ create: { ...PHOTO, noise } })
    .blur(1)
    .jpeg({ quality: 92 })
    .toBuffer();
  for (let index = 0; index < count; index++)
    fs.writeFileSync(path.join(folder, `${index}.jpg`), photo);
  return folder;
}

function writeSentences(folder: string, count: number): string {
  const sentences = ['article', 'story']
    .flatMap((name) =>
      fs.readFileSync(packagePath(`bench/texts/${name}.txt`), 'utf8').split(/(?<=\.)\s+|\n/),
    )
    .filter((sentence) => sentence.trim() !== '');
  const lines = Array.from(
    { length: count },
    (_, index) => `${index}. ${at(sentences, index % sentences.length)}`,
  );
  const file = path.join(folder, 'sentences.txt');
  fs.writeFileSync(file, lines.join('\n'));
  return file;
}

/** The first and the last that this process may use, which are seldom two threads of one core. */
function twoCores(): [number, number] {
  const list = /^Cpus_allowed_list:\s*(.*)$/m.exec(readOfProcess('self', 'status'))?.[1] ?? '';
  const ends = list.split(/[,-]/).map(Number);
  if (ends.length < 2) throw new Error('This part needs Linux and two cores');
  return [at(ends, 0), at(ends, ends.length - 1)];
}

async function untilLent(call: Bridge): Promise<void> {
  const deadlineMs = performance.now() + LINK_TIMEOUT_MS;
  while (!(await call('status', {})).peers.some(({ contributing }) => contributing)) {
    if (performance.now() > deadlineMs) throw new Error('The hosts did not link');
    await sleep(200);
  }
}

export async function measureTwoHosts(
  folder: string,
  { rounds }: Options,
  kinds = KINDS,
): Promise<Measured> {
  const cores = twoCores();
  const [home, lenderHome] = [path.join(folder, 'requester'), path.join(folder, 'lender')];
  for (const [index, { source }] of kinds.entries())
    stagecoach(home, ['add', source, '--name', `model-${index}`, '--no-private']);
  const { invite } = stagecoach(home, ['network', 'create', '--discovery', 'off']) as {
    invite: string;
  };
  stagecoach(lenderHome, ['network', 'join', invite]);
  return owning(async (own) => {
    const flags = { threads: 1, device: 'cpu', 'peer-host': '127.0.0.1', 'peer-port': 0 };
    const start = async (
      place: string,
      core: number,
      more: Record<string, string>,
    ): Promise<Server> => own(await startServer(place, { ...flags, ...more }, [], core));
    const requester = await start(home, cores[0], { contribute: 'never' });
    await start(lenderHome, cores[1], { contribute: 'always', peer: requester.peerAddress ?? '' });
    const call = httpBridge(requester.url, new Home(home).identity().owner_token);
    await untilLent(call);

    const measured: Measured[] = [];
    for (const [index, { title, count, write }] of kinds.entries()) {
      const model = `model-${index}`;
      const inputOf = async (items: number): Promise<string> =>
        write(fs.mkdtempSync(path.join(folder, 'input-')), items);
      /** The model is loaded here. The peer has to load its replica while the batch runs. */
      const run = async (
        input: string,
        share: boolean,
      ): Promise<{ perS: number; lent: number }> => {
        await call('unload', { model });
        await call('load', { model });
        await untilChildrenRest();
        const startMs = performance.now();
        const { id } = await call('batch_start', { model, inputs: [input], share });
        const { state, done, failed, shares, error } = await call('batch_wait', { id });
        const perS = (1000 * done) / (performance.now() - startMs);
        if (state !== 'done' || failed > 0)
          throw new Error(error?.message ?? `${failed} items failed`);
        await call('batch_delete', { id });
        return { perS, lent: sum(shares.map((one) => (one.peer === null ? 0 : one.done))) / done };
      };
      // The peer fetches the weights in this one.
      await run(await inputOf(Math.ceil(count / 6)), true);
      const input = await inputOf(count);
      const sides = [true, false].map((share) => ({
        share,
        runs: [] as Awaited<ReturnType<typeof run>>[],
      }));
      for (let round = 0; round < rounds; round++)
        for (const { share, runs } of round % 2 === 0 ? sides : sides.toReversed())
          runs.push(await run(input, share));
      const [both, alone] = [at(sides, 0).runs, at(sides, 1).runs];
      const ratesOf = (runs: typeof both): number[] => runs.map(({ perS }) => perS);
      const comparison = comparePairs(
        `Two hosts: ${title}`,
        'one of them',
        ratesOf(both),
        ratesOf(alone),
      );
      const lent = spreadOf(both.map((one) => one.lent)).median;
      measured.push({
        comparisons: [comparison],
        targets: [atLeast(`${comparison.name}, against one`, comparison.ratio, 1.8)],
        facts: [{ name: `${comparison.name}, the peer's share`, value: lent }],
      });
      await call('unload', { model });
    }
    return joinFigures(measured);
  });
}
