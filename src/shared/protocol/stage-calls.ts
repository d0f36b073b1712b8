import { z } from 'zod';
import { stateRangeSchema, type StateRange } from '../decoder/hand-over.ts';
import {
  scoreSchema,
  stepOnWire,
  stepSchema,
  tokenId,
  type Step,
  type StepResult,
} from '../decoder/step.ts';
import { StagecoachError } from '../errors.ts';
import type { Tensor } from '../tensor.ts';
import type { Request } from './caller.ts';
import type { Frame } from './frame.ts';
import { parseBody } from './messages.ts';
import type { Reply } from './responder.ts';

/** What a stage of a language model does. */
export interface SequenceCalls {
  /**
   * Takes a slot unless the sequence has one, or throws `no_free_slot`. Resolves with the latest
   * position, no later than `position`, from which the stage can go on. What follows is discarded.
   */
  claim(sequence: string, position?: number): Promise<number>;
  step(steps: readonly Step[], epoch: number, signal?: AbortSignal): Promise<StepResult[]>;
  /** With `keeps`, the tokens stay for a later claim, until another sequence needs the slot. */
  release(sequence: string, keeps?: boolean): Promise<void>;
  /** What a sequence holds of some tokens, for another stage with the same layers. */
  readState(range: StateRange, signal?: AbortSignal): Promise<readonly Tensor[]>;
  /** Takes the place of a step of those tokens, so it too discards what follows. */
  writeState(range: StateRange, tensors: readonly Tensor[]): Promise<void>;
}

/** What a loaded stage does, wherever it is. `callsOver` turns these calls into frames, and `answerCall` back. */
export interface StageCalls extends SequenceCalls {
  run(inputs: readonly Tensor[], signal?: AbortSignal): Promise<readonly Tensor[]>;
}

const sequenceSchema = z.object({
  sequence: z.string().max(200),
  position: z.int().nonnegative().optional(),
  keep: z.boolean().optional(),
});
const claimedSchema = z.object({ length: z.int().nonnegative().default(0) });
const stepsSchema = z.compile(z.object({ steps: z.array(stepSchema).min(1).max(64) }));
const resultsSchema = z.compile(
  z.object({
    tokens: z.array(tokenId.nullable()),
    earlier: z.array(z.array(tokenId)).optional(),
    scores: z.array(z.array(scoreSchema)).optional(),
  }),
);

/** In a batch, the tensors of step 2 are named `2/NAME`. */
function joinTensors(items: readonly { tensors: readonly Tensor[] }[]): Tensor[] {
  return items.flatMap(({ tensors }, index) =>
    tensors.map((tensor) => ({ ...tensor, name: `${index}/${tensor.name}` })),
  );
}

function tensorsOfStep(tensors: readonly Tensor[], index: number): Tensor[] {
  const prefix = `${index}/`;
  return tensors
    .filter(({ name }) => name.startsWith(prefix))
    .map((tensor) => ({ ...tensor, name: tensor.name.slice(prefix.length) }));
}

export function callsOver(
  call: (request: Request, signal?: AbortSignal) => Promise<Frame>,
): StageCalls {
  return {
    async run(tensors, signal) {
      return (await call({ op: 'run', tensors }, signal)).tensors;
    },
    async claim(sequence, position) {
      const reply = await call({ op: 'claim', body: { sequence, position } });
      return parseBody(claimedSchema, reply).length;
    },
    async step(steps, epoch, signal) {
      const body = { steps: steps.map(stepOnWire) };
      const reply = await call({ op: 'run', epoch, body, tensors: joinTensors(steps) }, signal);
      const { tokens, earlier, scores } = parseBody(resultsSchema, reply);
      return steps.map((_, index) => ({
        token: tokens[index] ?? null,
        earlier: earlier?.[index],
        scores: scores?.[index],
        tensors: tensorsOfStep(reply.tensors, index),
      }));
    },
    async release(sequence, keep) {
      await call({ op: 'release', body: { sequence, keep } });
    },
    async readState(body, signal) {
      return (await call({ op: 'read_state', body }, signal)).tensors;
    },
    async writeState(body, tensors) {
      await call({ op: 'write_state', body, tensors });
    },
  };
}

export async function answerCall(
  stage: StageCalls,
  request: Frame,
  signal: AbortSignal,
): Promise<Reply> {
  const { op, version, tensors } = request;
  if (op === 'run' && (version === 1 || request.body.steps === undefined)) {
    return { tensors: await stage.run(tensors, signal) };
  }
  switch (version === 2 ? op : undefined) {
    case 'run': {
      const steps = parseBody(stepsSchema, request).steps.map((step, index) => ({
        ...step,
        tensors: tensorsOfStep(tensors, index),
      }));
      const results = await stage.step(steps, request.epoch ?? 0, signal);
      const body = {
        tokens: results.map(({ token }) => token),
        earlier: results.some(({ earlier }) => earlier)
          ? results.map(({ earlier }) => earlier ?? [])
          : undefined,
        scores: results.some(({ scores }) => scores)
          ? results.map(({ scores }) => scores ?? [])
          : undefined,
      };
      return { body, tensors: joinTensors(results) };
    }
    case 'claim': {
      const { sequence, position } = parseBody(sequenceSchema, request);
      return { body: { length: await stage.claim(sequence, position) } };
    }
    case 'release': {
      const { sequence, keep } = parseBody(sequenceSchema, request);
      await stage.release(sequence, keep);
      return {};
    }
    case 'read_state':
      return { tensors: await stage.readState(parseBody(stateRangeSchema, request)) };
    case 'write_state':
      await stage.writeState(parseBody(stateRangeSchema, request), tensors);
      return {};
    default:
      throw unknownOp(request);
  }
}

export function unknownOp({ op, version }: Frame): StagecoachError {
  const message = `The op "${op}" is unknown here in version ${version}.`;
  return new StagecoachError('invalid_request', message, 'See docs/protocol.md.');
}
