// Reads the tokens that Whisper wrote for one window as segments, and says where the next window starts.
import { at } from '../../../shared/lists.ts';
import { FRAMES_PER_TIMESTAMP } from '../../models/tasks/transcription.ts';
import type { Window } from './recording.ts';

/** As shares of a window: how far back a better seam is looked for, and the end where a word may be cut. */
const [SEAM_SHARE, EDGE_SHARE] = [1 / 4, 1 / 30];
/** In frames. whisper-base's timestamps came up to 0.45 s after the pause between two sentences. */
const PAUSE = { frames: 10, before: 60, after: 10 };
/** A pause is 15 dB below the speech around it. */
const PAUSE_DEPTH = 1.5;

/** Frames count from the window's start. The tokens include the timestamps. */
export interface Span {
  readonly start: number;
  readonly end: number;
  readonly tokens: readonly number[];
  /** Whether a timestamp ends it. */
  readonly isClosed: boolean;
}

interface Written extends Pick<Window, 'frames' | 'isLast' | 'loudness'> {
  /** False if its text ran out of room, so that more may have been said after its last segment. */
  readonly isComplete: boolean;
}

/** `tokens` lack the end token. A segment that has begun is among the spans, even if it has no text yet. */
export function spansOf(tokens: readonly number[], firstTimestamp: number, frames: number): Span[] {
  const frameOf = (token: number): number =>
    Math.min((token - firstTimestamp) * FRAMES_PER_TIMESTAMP, frames);
  const spans: Span[] = [];
  let open: number[] = [];
  const add = (end: number, isClosed: boolean): void => {
    spans.push({ start: Math.max(frameOf(at(open, 0)), 0), end, tokens: open, isClosed });
    open = [];
  };
  for (const token of tokens) {
    open.push(token);
    if (token >= firstTimestamp && open.some((one) => one < firstTimestamp))
      add(frameOf(token), true);
  }
  if (open.length > 0) add(frames, false);
  return spans;
}

/**
 * The spans to keep, and the frame at which the next window starts. A window's end cuts through speech,
 * so what follows the seam is heard again in one piece. Timestamps are too rough for a seam: one that is
 * late loses the next word. So the seam goes into a pause that the text's punctuation confirms, if it can.
 */
export function cutAtSeam<Piece extends Span & { readonly text: string }>(
  spans: readonly Piece[],
  { frames, isLast, loudness, isComplete }: Written,
): { kept: readonly Piece[]; seam: number } {
  const closed = spans.filter(({ isClosed, end }) => isClosed && end > 0);
  const last = closed.at(-1);
  if (!last || (isLast && ((isComplete && last === spans.at(-1)) || last.end === frames)))
    return { kept: spans, seam: frames };
  const cutAfter = (span: Piece, seam: number): { kept: Piece[]; seam: number } => ({
    kept: [...spans.slice(0, spans.indexOf(span)), { ...span, end: seam }],
    seam,
  });
  const whole = closed.filter(({ end }) => isLast || end < frames * (1 - EDGE_SHARE));
  const latest = whole.at(-1) ?? last;
  const near = whole.filter(({ end }) => end >= Math.min(latest.end, frames * (1 - SEAM_SHARE)));
  for (const span of (isLast ? [latest] : near).toReversed()) {
    const pause = /\p{P}\s*$/u.test(span.text) ? pauseNear(span, loudness) : undefined;
    if (pause !== undefined) return cutAfter(span, pause);
  }
  return cutAfter(latest, latest.end);
}

/** The middle of the quietest stretch around a span's end, if that is a pause. Of equals, the latest. */
function pauseNear({ start, end }: Span, loudness: Float32Array): number | undefined {
  const levelOf = (from: number, count: number): number =>
    Math.max(...loudness.subarray(from, from + count));
  const first = Math.max(end - PAUSE.before, Math.floor((start + end) / 2));
  const latest = Math.min(end + PAUSE.after, loudness.length - PAUSE.frames);
  let quietest = { level: levelOf(first, PAUSE.before + PAUSE.after) - PAUSE_DEPTH, from: -1 };
  for (let from = first; from <= latest; from++) {
    const level = levelOf(from, PAUSE.frames);
    if (level <= quietest.level) quietest = { level, from };
  }
  return quietest.from < 0 ? undefined : quietest.from + PAUSE.frames / 2;
}
