// Folders of photos through ResNet-50 with `batch`, against Python with ONNX Runtime and Pillow.
import fs from 'node:fs';
import path from 'node:path';
import sharp from 'sharp';
import { packagePath } from '../src/main/programs/installation.ts';
import { at, least } from '../src/shared/lists.ts';
import type { Label } from '../src/shared/tasks.ts';
import { cached, sourceOf } from './cache.ts';
import { publishedFolder } from './checkpoints.ts';
import { atLeast, comparePairs, joinFigures, type Measured } from './figures.ts';
import type { Options } from './options.ts';
import { owning } from './owned.ts';
import { runPython, startPython } from './peers/install.ts';
import { untilChildrenRest } from './process-tree.ts';
import { startServer } from './server.ts';
import { MODEL, stagecoach } from './stagecoach-engine.ts';

const FILES = ['config.json', 'preprocessor_config.json', 'model.safetensors'];
const EXPORT = 'bench/peers/export-resnet.py';
/** The second only for the photos that it carries. */
const PACKAGES = ['pillow==13.0.0', 'scikit-image==0.26.0'];
const PHOTOS = ['chelsea.png', 'coffee.png', 'astronaut.png', 'motorcycle_left.png', 'rocket.jpg'];
const FOLDERS = [
  { label: "a phone's photos", width: 4032, height: 3024, count: 40 },
  { label: 'photos of 640 × 480', width: 640, height: 480, count: 200 },
];
const WARM_UP = { width: 640, height: 480, count: 10 };

interface Classified {
  readonly seconds: number;
  readonly labels: readonly string[];
}

/** Writes the photos as JPEG files, again and again. Each copy ends in a byte of its own, so none is another's double. */
async function writePhotos(
  folder: string,
  packages: string,
  { width, height, count }: typeof WARM_UP,
): Promise<string> {
  const encode = (name: string): Promise<Buffer> =>
    sharp(path.join(packages, 'skimage/data', name))
      .resize(width, height)
      .jpeg({ quality: 92 })
      .toBuffer();
  const files = await Promise.all(PHOTOS.map(encode));
  const target = fs.mkdtempSync(path.join(folder, 'photos-'));
  for (let index = 0; index < count; index++) {
    const bytes = Buffer.concat([at(files, index % files.length), Buffer.of(index)]);
    fs.writeFileSync(path.join(target, `${String(index).padStart(3, '0')}.jpg`), bytes);
  }
  return target;
}

/** Timed as a whole command, with its start and its file of results. */
function runBatch(home: string, photos: string): Classified {
  const output = path.join(fs.mkdtempSync(`${photos}-results-`), 'results.jsonl');
  const startMs = performance.now();
  stagecoach(home, ['batch', MODEL, photos, '--output', output]);
  const seconds = (performance.now() - startMs) / 1000;
  const lines = fs.readFileSync(output, 'utf8').trim().split('\n');
  const results = lines.map((line) => (JSON.parse(line) as { result: Label[] }).result);
  return { seconds, labels: results.map((labels) => at(labels, 0).label) };
}

export async function measurePhotos(
  folder: string,
  { threads, rounds }: Options,
): Promise<Measured> {
  const home = path.join(folder, 'home');
  const checkpoint = await publishedFolder('resnet-50', 'microsoft/resnet-50', FILES);
  const { id2label: names } = JSON.parse(
    fs.readFileSync(path.join(checkpoint, 'config.json'), 'utf8'),
  ) as { id2label: Record<number, string> };
  const packages = await cached('photo-packages', PACKAGES, (target) =>
    runPython(
      '-m',
      'pip',
      'install',
      '-q',
      '--no-deps',
      '--no-compile',
      '--target',
      target,
      ...PACKAGES,
    ),
  );
  const exported = await cached('resnet-50-onnx', [sourceOf(EXPORT)], (target) =>
    runPython(packagePath(EXPORT), checkpoint, path.join(target, 'model.onnx')),
  );
  stagecoach(home, ['add', checkpoint, '--name', MODEL]);
  return owning(async (own) => {
    const model = path.join(exported, 'model.onnx');
    const peer = own(await startPython('photos-main.py', { model, packages, threads }));
    own(await startServer(home, { threads, device: 'cpu' }));
    const python =
      (isPool: boolean) =>
      async (photos: string): Promise<Classified> => {
        const { seconds, classes } = (await peer.ask({ folder: photos, isPool })) as {
          seconds: number;
          classes: number[];
        };
        return { seconds, labels: classes.map((index) => names[index] ?? '') };
      };
    const contestants = [
      { name: 'Stagecoach', run: (photos: string) => Promise.resolve(runBatch(home, photos)) },
      { name: 'Python (one photo at a time)', run: python(false) },
      { name: 'Python (a photo on each thread)', run: python(true) },
    ];
    const warmUp = await writePhotos(folder, packages, WARM_UP);
    for (const { run } of contestants) await run(warmUp);

    const measured: Measured[] = [];
    for (const kind of FOLDERS) {
      const photos = await writePhotos(folder, packages, kind);
      const sides = contestants.map((side) => ({ ...side, results: [] as Classified[] }));
      for (let round = 0; round < rounds; round++) {
        for (const { run, results } of round % 2 === 0 ? sides : sides.toReversed()) {
          await untilChildrenRest();
          results.push(await run(photos));
        }
      }
      const ratesOf = (results: Classified[]): number[] =>
        results.map(({ seconds }) => kind.count / seconds);
      const [ours, theirs] = [at(sides, 0).results, at(sides, 1).results];
      const title = `ResNet-50, ${kind.label}`;
      const comparisons = sides
        .slice(1)
        .map(({ name, results }) =>
          comparePairs(`${title}, photos/s`, name, ratesOf(ours), ratesOf(results)),
        );
      const same = at(ours, 0).labels.filter(
        (label, index) => label === at(theirs, 0).labels[index],
      );
      const targets = [
        atLeast(`${title}, against Python`, least(comparisons.map(({ ratio }) => ratio)), 1),
        atLeast(`${title}, best labels that are Python's`, same.length, kind.count),
      ];
      measured.push({ comparisons, targets });
    }
    return joinFigures(measured);
  });
}
