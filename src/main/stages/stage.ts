import type { StateRange } from '../../shared/decoder/hand-over.ts';
import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { encodedOf, PREFILL_CHUNK_TOKENS } from '../../shared/decoder/state.ts';
import type { Step, StepResult } from '../../shared/decoder/step.ts';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import type { StageCalls } from '../../shared/protocol/stage-calls.ts';
import type { StageFigures, StageStatus } from '../../shared/status.ts';
import { elementCount, MAX_RANK, type Tensor } from '../../shared/tensor.ts';
import { ignore } from '../../shared/waiting.ts';
import type { Reservation } from '../machine/ledger.ts';
import { isDecoder, type ActivationsInfo, type Manifest, type Model } from '../models/manifest.ts';
import { activationsAt, describePart, layersOf, layoutOf, type Part } from '../models/part.ts';
import { wholePictureTokens } from '../models/pictures.ts';
import { Attachments, type AdapterLoader } from './attachments.ts';

/**
 * One part of a model and the place where it runs: a worker of this host (`LocalStage`) or a peer
 * (`RemoteStage`). `open` loads it, and it holds its memory until `close`. When another stage of its
 * route is lost, it can go on in the repaired route.
 */
export abstract class Stage implements StageCalls {
  /** Undefined unless the model is a decoder. */
  readonly layout: DecoderLayout | undefined;
  /** See `perTokenTensorsOf`. */
  readonly perToken: ReadonlyMap<string, ActivationsInfo>;
  /** Resolves soon after `ended` aborts, with the whole reason. */
  readonly failure: Promise<StagecoachError>;
  /** Only for a stage that is loaded. */
  readonly adapters = new Attachments((...parameters) => this.loadAdapter(...parameters));
  /** Stays true after the stage has ended. */
  isLoaded = false;
  role: StageStatus['role'] = 'both';
  /** Whether `open` should wait for the first request's inputs, which the gate would run. */
  abstract readonly wantsInputs: boolean;
  /** What the stage holds of this host's memory. */
  abstract readonly reservations: readonly Reservation[];
  protected opening: Promise<this> | undefined;
  private readonly ending = new AbortController();
  private giveReason: (reason: StagecoachError | Promise<StagecoachError>) => void = ignore;
  private closed: Promise<void> | undefined;

  constructor(
    readonly model: Model,
    readonly part: Part,
    /** Null for this host. */
    readonly peer: StageStatus['peer'],
  ) {
    this.layout = layoutOf(model.manifest, part);
    this.perToken = perTokenTensorsOf(model.manifest, part);
    this.failure = new Promise((resolve) => (this.giveReason = resolve));
  }

  /** Aborts as soon as the stage is lost, is closed, or has failed to load. */
  get ended(): AbortSignal {
    return this.ending.signal;
  }

  /** Loads the stage. Further calls wait for the same load. */
  open(inputs?: readonly Tensor[]): Promise<this> {
    return (this.opening ??= this.load(inputs).then(
      () => {
        this.isLoaded = true;
        return this;
      },
      async (error: unknown) => Promise.reject(await this.fail(error)),
    ));
  }

  /** Unloads the stage, or stops loading it. Resolves when its memory is back. */
  close(): Promise<void> {
    void this.end(unloaded());
    return (this.closed ??= this.unload());
  }

  /** Only for a stage that is loaded. */
  status(): StageStatus {
    const { model, part, peer } = this;
    return {
      ...this.figures(),
      model: model.name,
      name: describePart(model.manifest, part),
      layers: layersOf(model.manifest, part),
      peer,
      lent: false,
      role: this.role,
    };
  }

  /** Whether a tensor of a step with `length` tokens has the type and shape that the manifest declares. */
  isWellFormed({ name, dtype, shape }: Tensor, length: number): boolean {
    const encoded = encodedOf(this.layout?.state ?? []);
    if (name === encoded?.name)
      return dtype === encoded.dtype && shape.join() === encoded.shape.join();
    const declared = this.perToken.get(name);
    if (!declared) return dtype === 'int64' && elementCount(shape) <= MAX_RANK;
    return dtype === declared.dtype && shape.join() === [1, length, ...declared.shape].join();
  }

  abstract run(inputs: readonly Tensor[], signal?: AbortSignal): Promise<readonly Tensor[]>;
  /** A sequence that gets `no_free_slot` has joined the stage's queue, and stays in it until `release`. */
  abstract claim(sequence: string, position?: number): Promise<number>;
  /** Resolves with true once the sequence's turn in the queue has come, and with false at a deadline. */
  abstract waitForSlot(sequence: string, signal: AbortSignal): Promise<boolean>;
  abstract step(steps: readonly Step[], epoch: number, signal?: AbortSignal): Promise<StepResult[]>;
  abstract release(sequence: string, keeps?: boolean): Promise<void>;
  abstract readState(range: StateRange, signal?: AbortSignal): Promise<readonly Tensor[]>;
  abstract writeState(range: StateRange, tensors: readonly Tensor[]): Promise<void>;
  abstract figures(): StageFigures;
  /** Brings the figures up to date, as far as that is quickly possible. */
  abstract refresh(): Promise<void>;
  protected abstract load(inputs: readonly Tensor[] | undefined): Promise<void>;
  protected abstract unload(): Promise<void>;
  protected abstract loadAdapter(
    ...parameters: Parameters<AdapterLoader>
  ): ReturnType<AdapterLoader>;

  protected fail(error: unknown): Promise<StagecoachError> {
    return this.end(asStagecoachError(error));
  }

  /** The first reason counts. */
  protected end(reason: StagecoachError | Promise<StagecoachError>): Promise<StagecoachError> {
    this.giveReason(reason);
    this.ending.abort();
    return this.failure;
  }
}

export type DecoderStage = Stage & { readonly layout: DecoderLayout };

export function takesSteps(stage: Stage): stage is DecoderStage {
  return stage.layout !== undefined;
}

/**
 * The tensors that enter or leave a part with one row for each token: the tokens and the activations.
 * Anything else that crosses a cut is a size, which some exports measure once and use in later layers.
 */
export function perTokenTensorsOf(manifest: Manifest, part: Part): Map<string, ActivationsInfo> {
  const tokens = isDecoder(manifest) ? [{ ...manifest.token_input, shape: [] }] : [];
  const crossing = [part.start, part.end].flatMap((cut) => activationsAt(manifest, cut));
  return new Map([...tokens, ...crossing].map((info) => [info.name, info]));
}

/** The most tokens that one step of a decoder may have. */
export function mostStepTokensOf(manifest: Manifest): number {
  const ofPicture = isDecoder(manifest) ? wholePictureTokens(manifest.pictures) : 0;
  return Math.max(chunkTokensOf(manifest), ofPicture);
}

/** The same for a step of text. */
export function chunkTokensOf(manifest: Manifest): number {
  return isDecoder(manifest) && manifest.takes_one_token ? 1 : PREFILL_CHUNK_TOKENS;
}

export function unloaded(): StagecoachError {
  return new StagecoachError('stage_closed', 'The model was unloaded.', 'Try again.');
}
