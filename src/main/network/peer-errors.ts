// An error's message can hold private things: paths, a worker's log, a driver's output. So an error
// crosses a link only as a code and numbers, and the host that receives it puts them into words.
import { z } from 'zod';
import { asStagecoachError, StagecoachError, type ErrorCode } from '../../shared/errors.ts';
import { formatExactSize as size } from '../../shared/sizes.ts';
import { OverBudget } from '../machine/charge.ts';
import { TooLong } from '../stages/confinement.ts';

/** A peer's text, without the control characters that could steer a terminal. */
export const peerText = z
  .string()
  // The length is limited before the text is cut, because a slice keeps the whole string in memory.
  .max(10_000)
  .transform((value) => value.slice(0, 200).replace(/\p{Cc}/gu, ' '));

interface Wording {
  readonly code: ErrorCode;
  readonly say: (...numbers: number[]) => string;
  readonly remedy: string;
}

const REPLAN = 'Try again; the route is planned afresh.';
const ASK = 'Try again. If it recurs, the log of that PC has the details.';
const UPDATE = 'Update Stagecoach on both PCs.';
const NEEDS_MEMORY = 'Use smaller inputs or a lower --context, or have its owner raise --memory.';

/** The message and remedy for each code. A code that is not here is sent as `internal_error`. */
const BY_CODE = {
  internal_error: ['Something unexpected went wrong there.', ASK],
  invalid_request: ['It found the request or its tensors not valid.', 'Check the inputs.'],
  context_exceeded: ["A sequence is longer than its stage's context.", 'Raise --context.'],
  cancelled: ['The request was cancelled there.', ''],
  forbidden: [
    'The host that has the model sends no weights: its upload limit is 0.',
    'Raise "lend_upload" there.',
  ],
  model_not_found: ['No shared model has a sound copy of that file.', 'Add the model again.'],
  file_unreadable: ['It could not read or write one of its files.', ASK],
  file_damaged: ['Its copy of a file is damaged, and no member has a sound one.', ASK],
  manifest_invalid: ["It could not read the model's manifest.", UPDATE],
  weight_format_unsupported: ["Its device can't use the format of these weights.", REPLAN],
  download_failed: [
    "It could not get the model's files from any member.",
    'Bring a PC that has the model online.',
  ],
  disk_full: ['Its disk is full.', 'Have its owner free some space.'],
  no_runnable_device: ['No device that it may use can run the stage.', ASK],
  budget_exceeds_device: ['The stage needs more memory than it can give.', NEEDS_MEMORY],
  execution_provider_declined_graph: ['Its device takes too little of the stage.', REPLAN],
  numeric_gate_failed: ['Its device gives wrong results.', 'Have its owner update the driver.'],
  device_lost: ['Its device was lost during a run.', REPLAN],
  bad_frame: ['It got a frame that it could not read, or that is over a limit.', ASK],
  worker_failed: ['Its worker died or froze.', ASK],
  stage_closed: ['Its stage was unloaded.', 'Try again.'],
  runtime_error: [
    'ONNX Runtime could not load or run the graph.',
    "Check the model and its inputs. The log of that PC has the runtime's message.",
  ],
  no_free_slot: ['Its stage has no free slot, or another member is next.', 'Wait for a slot.'],
  stale_epoch: ['A step came from an earlier route.', 'Try again.'],
  unknown_sequence: ['Its stage does not hold that sequence.', 'Try again.'],
  too_many_requests: ['It was asked too much at once.', 'Ask less often.'],
  invite_refused: [
    'The host refused this PC: its invite is for another network or out of date, or it was removed.',
    'Ask a member of that network for a new invite, and join with it.',
  ],
  lease_refused: ['The peer refused the lease.', REPLAN],
  graph_refused: [
    'It refused the graph, which has an operator that lenders do not run, reads a file that is not among its weights, or is over a limit.',
    'Run this model on its own host, or export it with standard operators.',
  ],
  peer_failed: ['It could not use what it was sent.', ASK],
  forward_failed: ['Hidden states did not get from one peer to the next.', 'Try again.'],
  run_too_long: ['A load or a run took longer than its owner allows.', 'Use smaller inputs.'],
  duplicate_identity: [
    "Another running host has this one's identity: its home folder is a copy of this one.",
    'On one of the two, leave the network while it runs, and join again. It then has a new identity.',
  ],
  own_address: ["That is this host's own address.", 'Dial another.'],
  version_mismatch: ['The two hosts speak different link versions.', UPDATE],
} satisfies Partial<Record<ErrorCode, [message: string, remedy: string]>>;

function refusal(say: string | Wording['say'], remedy = REPLAN): Wording {
  return { code: 'lease_refused', say: typeof say === 'string' ? () => say : say, remedy };
}

/** The finer reasons that a host can give, each with the numbers that its sentence takes. */
const BY_REASON = {
  not_lending: refusal('The peer is not lending.'),
  in_use: refusal('The peer is not lending while it is in use.'),
  paused: refusal("The peer's owner has paused lending."),
  asleep: refusal('The peer is going to sleep, or has just woken.'),
  short_of_memory: refusal('The peer is short of memory.'),
  workers_fail: refusal("The peer is not lending, because its workers don't start."),
  left: refusal('The peer left.'),
  metered: refusal('The peer is on a metered connection, so it fetches nothing.'),
  not_approved: refusal("The peer's owner has not approved the model."),
  adapter_not_approved: refusal(
    "The peer's owner has not approved the adapter.",
    'Its owner can do that with "stagecoach network approve".',
  ),
  no_adapters: refusal(
    'The peer runs its stages on an accelerator or an outside worker, which takes no adapter.',
    'Its owner can set the device to "auto".',
  ),
  adapter_unfit: refusal(
    "The adapter's updates do not fit the peer's layers of its base.",
    'Add the adapter again.',
  ),
  too_many_adapters: refusal((most) => `A lease may have ${most} adapters.`),
  withdrawn: refusal("The peer's owner has withdrawn the model."),
  recalled: refusal("The peer's owner took the memory back."),
  compiled: refusal('The peer has compiled the stage for a better device, and will load it there.'),
  unused: refusal((minutes) => `The peer unloaded its stage after ${minutes} min without use.`),
  expired: refusal('The lease has expired.'),
  given_back: refusal('The lease was given back.'),
  too_many_leases: refusal('That is one lease too many.'),
  no_such_stage: refusal((start, end) => `Blocks ${start} to ${end} are no stage of that model.`),
  layer_limit: refusal(
    (layers, limit) => `The peer would hold ${layers} layers of the model; its limit is ${limit}.`,
  ),
  no_spare_memory: refusal(
    (needed, spare) =>
      `The stage needs ${size(needed)} of memory; the peer can spare ${size(spare)} now.`,
  ),
  disk_limit: refusal(
    (needed, limit) =>
      `The peer would store ${size(needed)} of others' models; its limit is ${size(limit)}.`,
    'Its owner can raise "lend_disk".',
  ),
  damaged: {
    code: 'file_damaged',
    say: () => 'A file of its stage was found damaged, so what it has computed may be wrong.',
    remedy: 'Ask again.',
  },
  memory_limit: {
    code: 'budget_exceeds_device',
    say: (needed, free) => `The stage needs ${size(needed)} of memory, and ${size(free)} is free.`,
    remedy: NEEDS_MEMORY,
  },
  outgrown: {
    code: 'budget_exceeds_device',
    say: (most) => `The stage asked for more memory than the ${size(most)} that it could have.`,
    remedy: NEEDS_MEMORY,
  },
  time_limit: {
    code: 'run_too_long',
    say: (seconds) => `A load or a run took over ${seconds} s, which is all that its owner allows.`,
    remedy: 'Use smaller inputs, or have the owner raise "lend_run_seconds".',
  },
  link_version: {
    code: 'version_mismatch',
    say: (dialler, listener) =>
      `The dialling host speaks link version ${dialler}, and the other one ${listener}.`,
    remedy: 'Update the one with the lower number.',
  },
  connection_limit: {
    code: 'peer_failed',
    say: (count) => `The dialling host has ${count} connections there, which is the limit.`,
    remedy: 'Try again.',
  },
} satisfies Record<string, Wording>;

export type Reason = keyof typeof BY_REASON;

const keyOf = <Table extends object>(table: Table): z.ZodType<keyof Table & string> =>
  z.enum(Object.keys(table) as (keyof Table & string)[]);

export const peerCodeSchema = keyOf(BY_CODE).catch('internal_error');
const wireErrorSchema = z.object({
  code: peerCodeSchema,
  reason: keyOf(BY_REASON).optional().catch(undefined),
  numbers: z.array(z.number()).max(8).readonly().catch([]),
});

/** All that a peer is told of an error. */
type WireError = z.infer<typeof wireErrorSchema>;

/** An error that is made of a reason and numbers, so a peer gets exactly the same message. */
export class PeerError extends StagecoachError {
  readonly numbers: readonly number[];

  constructor(
    readonly reason: Reason,
    ...numbers: number[]
  ) {
    const { code, say, remedy }: Wording = BY_REASON[reason];
    super(code, say(...numbers), remedy);
    this.numbers = numbers;
  }
}

/** The one way in which an error leaves this host for a peer. */
export function toPeer(thrown: unknown): WireError {
  const error = asStagecoachError(thrown);
  const code = peerCodeSchema.parse(error.code);
  if (error instanceof PeerError) return { code, reason: error.reason, numbers: error.numbers };
  if (error instanceof TooLong) return { code, reason: 'time_limit', numbers: [error.seconds] };
  if (!(error instanceof OverBudget)) return { code, numbers: [] };
  const { neededBytes, freeBytes } = error;
  return neededBytes === undefined
    ? { code, reason: 'outgrown', numbers: [freeBytes] }
    : { code, reason: 'memory_limit', numbers: [neededBytes, freeBytes] };
}

/** Turns a peer's code and numbers into an error. None of the peer's own text is used. */
export function fromPeer(body: unknown): StagecoachError {
  const { code, reason, numbers } = wireErrorSchema.parse(z.looseObject({}).catch({}).parse(body));
  if (reason && BY_REASON[reason].say.length === numbers.length)
    return new PeerError(reason, ...numbers);
  return errorOfCode(code);
}

/** An error in the words that a peer would read for its code, unless another message is given. */
export function errorOfCode(
  code: keyof typeof BY_CODE,
  message = BY_CODE[code][0],
): StagecoachError {
  return new StagecoachError(code, message, BY_CODE[code][1]);
}

/** Removes control characters from an error, which may quote a name that a peer chose. */
export function printable({ code, message, remedy }: StagecoachError): StagecoachError {
  const clean = (text: string): string => text.slice(0, 4000).replace(/[^\P{Cc}\n]/gu, ' ');
  return new StagecoachError(code, clean(message), clean(remedy));
}

export function peerFailed(message: string): StagecoachError {
  return new StagecoachError('peer_failed', message, REPLAN);
}
