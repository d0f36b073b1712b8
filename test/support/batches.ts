import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { onTestFinished } from 'vitest';
import { LocalStage } from '../../src/main/stages/local-stage.ts';
import type { Parameters } from '../../src/shared/bridge.ts';
import type { Tensor } from '../../src/shared/tensor.ts';
import { folderWith, newFolder } from './folders.ts';
import { openHost, openLender, type TestHost } from './host.ts';
import { eventually } from './network.ts';
import { denseEncoder } from './tiny-encoder.ts';

/** Adds a shared model "encoder", whose vector for a text is one number. */
export const addEncoder = ({ call }: TestHost, name = 'encoder') =>
  call('add', { source: folderWith(denseEncoder()), name, private: false });

export const sentences = (count: number) =>
  Array.from({ length: count }, (_, index) => `Sentence ${index}${'!'.repeat(index % 7)}`);

export const listOf = (content: string | Uint8Array, name = 'list.txt') =>
  path.join(folderWith({ [name]: content }), name);

export const newOutput = () => path.join(newFolder(), 'out.jsonl');

export const linesOf = (file: string) =>
  fs
    .readFileSync(file, 'utf8')
    .split('\n')
    .slice(0, -1)
    .map((line) => JSON.parse(line));

type Request = Partial<Parameters<'batch_start'>>;

export const startBatch = ({ call }: TestHost, inputs: string[], more: Request = {}) =>
  call('batch_start', { model: 'encoder', inputs, output: newOutput(), share: true, ...more });

/** Resolves with the batch as it has ended, and its lines. */
export async function endOf({ call }: TestHost, { id }: { id: string }) {
  const batch = await call('batch_wait', { id });
  return { ...batch, lines: linesOf(batch.output) };
}

export const runBatch = async (host: TestHost, inputs: string[], more?: Request) =>
  endOf(host, await startBatch(host, inputs, more));

/** The lines that a batch of these texts must have, from one ordinary request. */
export async function expectedLines({ call }: TestHost, texts: string[], model = 'encoder') {
  const { results } = await call('task', { model, inputs: texts });
  return texts.map((input, index) => ({ input, result: results[index] }));
}

type Meddler = (outputs: readonly Tensor[], inputs: readonly Tensor[]) => unknown;
const meddlers = new WeakMap<object, Meddler>();
const { run } = LocalStage.prototype;
LocalStage.prototype.run = async function (inputs, signal) {
  const outputs = await run.call(this, inputs, signal);
  await meddlers.get(this['spec'].host)?.(outputs, inputs);
  return outputs;
};

/** Lets a test see, delay or change each run of a host's graphs, in stages that start later too. */
export function onRuns({ host }: TestHost, meddler: Meddler) {
  const counter = { runs: 0 };
  meddlers.set(host.stages, (...tensors) => (counter.runs++, meddler(...tensors)));
  onTestFinished(() => void meddlers.delete(host.stages));
  return counter;
}

/** A host with the encoder, and a peer that lends to it. */
export async function pair(flags = {}) {
  const a = await openHost(flags);
  await addEncoder(a);
  const b = await openLender(a);
  await eventually(() => a.lenders()).toHaveLength(1);
  return { a, b };
}

/** Keeps a host's own runs slow until something holds, so that a batch outlasts what a test waits for. */
export const slowUntil = (host: TestHost, isOver: () => boolean) =>
  onRuns(host, () => (isOver() ? undefined : sleep(400)));
