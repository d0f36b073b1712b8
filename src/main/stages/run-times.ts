import { channel, subscribe, unsubscribe } from 'node:diagnostics_channel';
import { z } from 'zod';
import { stepSchema } from '../../shared/decoder/step.ts';
import { sum } from '../../shared/lists.ts';
import type { Request } from '../../shared/protocol/caller.ts';
import { payloadBytes, type Frame } from '../../shared/protocol/frame.ts';
import type { StageStatus } from '../../shared/status.ts';

/** Names a stage and the place where it runs. Each loaded stage has one such object. */
export interface RunSite extends Pick<StageStatus, 'model' | 'device' | 'peer'> {
  readonly stage: string;
}

/** One run of a stage, by this host's clock. */
export interface RunTime {
  readonly site: RunSite;
  readonly sentMs: number;
  readonly answeredMs: number;
  /** As the worker or the peer reports it. An outside worker may not. */
  readonly computeMs: number | null;
  /** Both are 0 for a graph that is no language model. */
  readonly sequences: number;
  readonly tokens: number;
  readonly sentBytes: number;
  readonly answerBytes: number;
}

export type Call = (request: Request, signal?: AbortSignal) => Promise<Frame>;

/** Node's own way to watch a library: while nobody listens, a run pays for one check. */
const runs = channel('stagecoach:stage-run');

const stepsSchema = z.array(stepSchema.in.pick({ length: true, onward: true })).catch([]);
const earlierSchema = z.array(z.array(z.number())).catch([]);

/** Hears of every run of this process's stages, here or on peers. Returns how to stop. */
export function onRunTime(listener: (time: RunTime) => void): () => void {
  const receive = (message: unknown): void => listener(message as RunTime);
  subscribe(runs.name, receive);
  return () => unsubscribe(runs.name, receive);
}

/** Wraps `call`, so that the listeners of `onRunTime` get the time of each run. */
export function timed(site: RunSite, call: Call): Call {
  return async (request, signal) => {
    if (!runs.hasSubscribers || request.op !== 'run') return call(request, signal);
    const sentMs = performance.now();
    const reply = await call(request, signal);
    const answeredMs = performance.now();
    const seconds = z.number().nonnegative().safeParse(reply.body.run_s).data;
    const steps = stepsSchema.parse(request.body?.steps);
    const further = steps[0]?.onward ? earlierSchema.parse(reply.body.earlier) : [];
    runs.publish({
      ...{ site, sentMs, answeredMs },
      computeMs: seconds === undefined ? null : 1000 * seconds,
      sequences: steps.length,
      tokens: sum([...steps, ...further].map(({ length }) => length)),
      sentBytes: payloadBytes(request.tensors ?? []),
      answerBytes: payloadBytes(reply.tensors),
    } satisfies RunTime);
    return reply;
  };
}
