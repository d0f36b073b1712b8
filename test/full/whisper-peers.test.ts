import { expect, test, vi } from 'vitest';
import { folderWith } from '../support/folders.ts';
import { openHost, openLender, type TestHost } from '../support/host.ts';
import { tinyWhisper, tuneFile } from '../support/tiny-whisper.ts';

const inputs = [1, 2, 3].map((seed) => tuneFile(seed, 3));
const parameters = { temperature: 0, return_timestamps: true, no_speech_threshold: 1 };

const add = ({ call }: TestHost) =>
  call('add', { source: folderWith(tinyWhisper(), 'tiny'), private: false });
const transcribe = async ({ call }: TestHost, files = inputs) =>
  (await call('task', { model: 'tiny', inputs: files, parameters })).results;
const stagesOf = async ({ status }: TestHost) => (await status()).routes[0].stages;

test('a quantised Whisper writes the same in batches, split, after a lost worker, borrowed, and with its encoder on a peer', async () => {
  const a = await openHost();
  await add(a);
  const alone = [];
  for (const file of inputs) alone.push(...(await transcribe(a, [file])));
  expect(new Set(alone.map(({ text }) => text)).size).toBe(inputs.length);
  expect(await transcribe(a)).toEqual(alone);

  const split = await openLender(a, { stages: 2, contribute: 'never' });
  await split.call('load', { model: 'tiny' });
  const stages = split.host.stages.list();
  expect(stages).toHaveLength(4);
  const first = stages.find(({ layout, part }) => layout && part.start === 0)!;
  const step = first.step.bind(first);
  let count = 0;
  vi.spyOn(first, 'step').mockImplementation((...given) => {
    if (++count === 20) for (const stage of stages) process.kill(stage.figures().pid, 'SIGKILL');
    return step(...given);
  });
  expect(await transcribe(split)).toEqual(alone);
  expect(count).toBeGreaterThanOrEqual(20);

  // It has room for one worker, and the decoder's ends must stay.
  const small = await openHost({ memory: '260MiB' });
  await openLender(small);
  await add(small);
  expect(await transcribe(small)).toEqual(alone);
  const placed = (await stagesOf(small)).map(({ name, peer }) => [name, peer?.name]);
  expect(placed).toEqual([
    ['encoder', 'lender'],
    [expect.any(String), undefined],
  ]);
});
