// Runs under Wine, beside a copy of dist/ and the Windows modules. One worker goes on from another's state.
import fs from 'node:fs';
import { graphTensors } from './dist/main/stages/load.js';
import { Worker, WORKER_WAITS } from './dist/main/stages/worker.js';
import { callsOver } from './dist/shared/protocol/stage-calls.js';
import { tensorOf } from './dist/shared/tensor-values.js';

const { body, graph, input } = JSON.parse(fs.readFileSync(process.argv[2], 'utf8'));
let sharedTensors = 0;

async function newStage() {
  const worker = await Worker.start({ waits: WORKER_WAITS }, new AbortController().signal);
  await worker.call({ op: 'load', body, tensors: graphTensors([Buffer.from(graph, 'base64')]) });
  const calls = callsOver(async (request) => {
    const reply = await worker.call(request);
    sharedTensors += JSON.parse(reply.body.shared_tensors ?? '[]').length;
    return reply;
  });
  await calls.claim('a');
  const step = async (position, length) => {
    const tokens = Array.from({ length }, (_, index) => position + index);
    const tensors = [tensorOf(input.name, input.dtype, [1, length], tokens)];
    const [made] = await calls.step(
      [{ sequence: 'a', position, length, tensors, logits: true }],
      0,
    );
    return Buffer.from(made.tensors[0].data);
  };
  return { ...calls, step, worker };
}

const stages = [await newStage(), await newStage()];
const [giver, taker] = stages;
await giver.step(0, 70);
const pieces = [
  { sequence: 'a', position: 0, length: 33 },
  { sequence: 'a', position: 33, length: 37, recurrent: true },
];
// Side by side, so that both buffers are used.
const states = await Promise.all(pieces.map((piece) => giver.readState(piece)));
await Promise.all(pieces.map((piece, index) => taker.writeState(piece, states[index])));
const isSame = (await taker.step(70, 1)).equals(await giver.step(70, 1));
await Promise.all(stages.map(({ worker }) => worker.retire()));
console.log(JSON.stringify({ isSame, isAllShared: sharedTensors === states.flat().length }));
process.exit(0);
