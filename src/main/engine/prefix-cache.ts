import { commonLength, sum } from '../../shared/lists.ts';
import { MIB } from '../../shared/sizes.ts';
import { ActivationLog } from '../placement/activation-log.ts';
import { CHECKED_TOKENS } from '../placement/demand.ts';
import type { PictureSpan } from '../placement/picture-spans.ts';

/** Of all activation logs. Beyond it, a cached sequence that loses a stage is computed again from its tokens. */
const MOST_LOG_BYTES = 64 * MIB;
/** Computing a prefix of this length again keeps a person waiting. */
const LONG_PREFIX_TOKENS = 256;

/** What this host knows of a slot's contents. The stages hold the state itself, under `name`. */
export interface History {
  readonly name: string;
  /** The tokens that have passed every stage, as `keysOf` gives them. */
  readonly tokens: number[];
  readonly log: ActivationLog;
  /** Only prompts of one scope share a prefix, since a hit tells what has been sent before. */
  readonly scope?: string;
  /** A prompt that shares this many tokens goes on with the same conversation, even without its last answer. */
  questionLength?: number;
  /** Only with recurrent state: a prompt that shares fewer tokens than this has nothing to go on from. */
  firstSnapshot?: number;
}

/** A picture in a prompt. */
export interface PromptPicture extends PictureSpan {
  /** A SHA-256 of all that its embeddings depend on. */
  readonly digest: Buffer;
}

export const isOfPicture = (key: number): boolean => key < 0;

/**
 * The tokens by which texts are compared. All pictures have the same tokens, so in their places stand
 * negative numbers, which spell the picture's digest.
 */
export function keysOf(tokens: readonly number[], pictures: readonly PromptPicture[]): number[] {
  const keys = [...tokens];
  for (const { start, length, digest } of pictures)
    for (let index = 0; index < length; index++)
      keys[start + index] = -1 - digest.readUIntBE(6 * (index % 5), 6);
  return keys;
}

/** The finished sequences that a route's slots may still hold. */
export class PrefixCache {
  /** The longest unused first. */
  private histories: History[] = [];

  constructor(private readonly slots: number) {}

  keep(history: History): void {
    history.log.pictures = history.log.pictures.map((one) => ({ ...one, embeddings: undefined }));
    this.histories = [...this.histories, history].slice(-this.slots);
    for (const { log } of this.histories)
      if (sum(this.histories.map((other) => other.log.bytes)) > MOST_LOG_BYTES)
        log.shorten(CHECKED_TOKENS);
  }

  /** The sequence that a prompt is to go on from, or write over. Undefined if it gets an empty slot. */
  take(prompt: readonly number[], scope: string, slotsInUse: number): History | undefined {
    const { histories } = this;
    const isFull = slotsInUse + histories.length >= this.slots;
    const enough = Math.min(prompt.length - 1, isFull ? LONG_PREFIX_TOKENS : Infinity);
    const [best] = histories
      .filter((history) => history.scope === scope)
      .map((history) => ({ history, ...history, common: commonLength(history.tokens, prompt) }))
      // A sequence that shares only its opening may be another conversation, which will go on.
      .filter(
        ({ tokens, questionLength = Infinity, common }) =>
          common >= Math.min(enough, questionLength, tokens.length / 2),
      )
      .filter(
        ({ tokens, firstSnapshot = 1, common }) => common >= Math.min(firstSnapshot, tokens.length),
      )
      .sort((a, b) => b.common - a.common);
    const taken = best?.history ?? (isFull ? histories[0] : undefined);
    this.histories = histories.filter((history) => history !== taken);
    if (!taken || taken.scope === scope) return taken;
    return { name: taken.name, tokens: [], log: new ActivationLog(), scope };
  }
}
