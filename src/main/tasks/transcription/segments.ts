// Reads the tokens that Whisper wrote for one window as segments, and says where the next window starts.
import { FRAMES_PER_TIMESTAMP } from '../../models/tasks/transcription.ts';
import type { Window } from './recording.ts';

/** A segment that ends within this share of a window's end may have lost a part of its last word. */
const EDGE_SHARE = 1 / 30;

/** Frames count from the window's start. The tokens include the timestamps. */
export interface Span {
  readonly start: number;
  readonly end: number;
  readonly tokens: readonly number[];
}

/**
 * `tokens` lack the end token. The window's end cuts through speech, so only closed segments are taken,
 * and the next window starts where the last of them ends. All after that is heard again, in one piece.
 */
export function readSegments(
  tokens: readonly number[],
  firstTimestamp: number,
  { frames, isLast }: Pick<Window, 'frames' | 'isLast'>,
): { spans: Span[]; advance: number } {
  const frameOf = (token: number): number =>
    Math.min((token - firstTimestamp) * FRAMES_PER_TIMESTAMP, frames);
  const closed: Span[] = [];
  let open: number[] = [];
  const hasText = (): boolean => open.some((token) => token < firstTimestamp);
  const spanTo = (end: number): Span => {
    const [first = 0] = open;
    return { start: first >= firstTimestamp ? frameOf(first) : 0, end, tokens: open };
  };
  for (const token of tokens) {
    open.push(token);
    if (token < firstTimestamp || !hasText()) continue;
    closed.push(spanTo(frameOf(token)));
    open = [];
  }
  const last = closed.at(-1);
  const isAll = !last || last.end === 0 || (isLast && (open.length === 0 || last.end === frames));
  if (isAll) return { spans: hasText() ? [...closed, spanTo(frames)] : closed, advance: frames };
  const isAtEdge = !isLast && open.length === 0 && last.end > frames * (1 - EDGE_SHARE);
  const before = isAtEdge ? closed.at(-2) : undefined;
  return before?.end
    ? { spans: closed.slice(0, -1), advance: before.end }
    : { spans: closed, advance: last.end };
}
