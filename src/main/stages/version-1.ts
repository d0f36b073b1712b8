import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { isKv, isRecurrent } from '../../shared/decoder/state.ts';
import { invalidStep } from '../../shared/decoder/step.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import { describeTensor, findTensor, type Tensor } from '../../shared/tensor.ts';
import { SerialQueue } from '../../shared/waiting.ts';
import { Decoder } from '../../worker/decoder.ts';
import type { Held } from '../../worker/runtime/session.ts';
import { CopiedKv } from '../../worker/state/kv.ts';
import { RecurrentState } from '../../worker/state/recurrent.ts';
import { runWithState, type RunRows } from '../../worker/state/state.ts';

const isTensor = (held: Held): held is Tensor => 'data' in held;

/**
 * Makes an outside worker a stage like any other. Version 1 of the protocol knows no sequences, so
 * the host runs our worker's own decoder, and sends the state along with every run.
 */
export function withSequences(plain: StageCalls, layout: DecoderLayout): StageCalls {
  const [kv, recurrent] = [layout.state.filter(isKv), layout.state.filter(isRecurrent)];
  const states = [
    ...(recurrent.length > 0 ? [new RecurrentState(recurrent, layout.slots)] : []),
    ...(kv.length > 0 ? [new CopiedKv(kv)] : []),
  ];
  const runRows: RunRows = (rows, inputs, signal) =>
    runWithState(states, rows, inputs, async (all, { reads, writes }) => {
      const outputs = await plain.run([...all, ...reads.filter(isTensor)], signal);
      for (const { name, data } of writes.filter(isTensor)) {
        const output = findTensor(outputs, name);
        if (output.data.length !== data.length)
          throw invalidStep(`The worker's state "${name}" is ${describeTensor(output)}.`);
        data.set(output.data);
      }
      return [...outputs];
    });
  const decoder = new Decoder({ ...layout, batches: false }, states, runRows);
  const turns = new SerialQueue();
  return {
    run: (inputs, signal) => plain.run(inputs, signal),
    claim: (sequence, position) => turns.run(() => decoder.claim(sequence, position)),
    step: (steps, epoch, signal) => turns.run(() => decoder.step(steps, epoch, signal)),
    release: (sequence, keeps) => turns.run(() => decoder.release(sequence, keeps)),
  };
}
