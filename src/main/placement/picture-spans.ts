// Where pictures lie among a sequence's tokens, and what that means for its steps.
import { PICTURE_INPUTS } from '../../shared/decoder/pictures.ts';
import type { Step } from '../../shared/decoder/step.ts';
import { sum } from '../../shared/lists.ts';
import { tokensOf, type Tensor } from '../../shared/tensor.ts';
import { isDecoder } from '../models/manifest.ts';
import type { DecoderStage, Stage } from '../stages/stage.ts';

export interface PictureSpan {
  readonly start: number;
  readonly length: number;
  /** How many of its tokens make a row. */
  readonly columns: number;
  /** Whether its tokens see each other, and so must share a step. */
  readonly isWhole: boolean;
  /** The tower's output. Only the stage with the embedding needs it, so a cached sequence doesn't keep it. */
  readonly embeddings?: Tensor;
}

function spanAt(spans: readonly PictureSpan[], position: number): PictureSpan | undefined {
  return spans.find(({ start, length }) => start <= position && position < start + length);
}

/** Where a step ends that would end at `wanted`, since its tokens are all text or all of one picture. */
export function stepEnd(spans: readonly PictureSpan[], position: number, wanted: number): number {
  const span = spanAt(spans, position);
  if (span) return Math.min(span.start + span.length, span.isWhole ? Infinity : wanted);
  return Math.min(wanted, ...spans.map(({ start }) => start).filter((start) => start > position));
}

/** The latest position, at or before this one, at which a step can end. */
export function lastStepEnd(spans: readonly PictureSpan[], position: number): number {
  const span = spanAt(spans, position);
  return span?.isWhole ? span.start : position;
}

/** Whether pictures change what a stage computes. The head takes their tokens like any others. */
export function isToldOfPictures({ layout, part }: Pick<Stage, 'layout' | 'part'>): boolean {
  return part.start === 0 || (layout?.state.length ?? 0) > 0;
}

/** Only graphs for the CPU have the inputs for pictures. */
export function takesPictures(stages: readonly Stage[]): boolean {
  return stages.filter(isToldOfPictures).every((stage) => stage.status().device === 'cpu');
}

/** A step with what its stage must know of the pictures in it and before it. */
export function withPictures(step: Step, stage: DecoderStage, spans: readonly PictureSpan[]): Step {
  if (spans.length === 0 || !isToldOfPictures(stage)) return step;
  const { manifest } = stage.model;
  const { position } = step;
  // With M-RoPE, a picture takes as many positions as its longer side has tokens.
  const saved = spans
    .filter(({ start, length }) => start + length <= position)
    .map(({ length, columns }) => length - Math.max(columns, length / columns));
  const lag = isDecoder(manifest) && manifest.pictures?.rotary ? sum(saved) : undefined;
  const span = spanAt(spans, position);
  if (!span) return { ...step, lag };
  const picture = { offset: position - span.start, columns: span.columns };
  const own =
    stage.part.start === 0 && span.embeddings
      ? [tokensOf(span.embeddings, picture.offset, step.length)]
      : [];
  const tensors = own.map((tensor) => ({ ...tensor, name: PICTURE_INPUTS.embeddings }));
  return { ...step, lag, picture, tensors: [...step.tensors, ...tensors] };
}
