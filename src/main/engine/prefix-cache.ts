import { commonLength, sum } from '../../shared/lists.ts';
import { MIB } from '../../shared/sizes.ts';
import { TensorLog } from '../placement/activation-log.ts';
import { CHECKED_TOKENS } from '../placement/demand.ts';

/** Of hidden states. Beyond it, a sequence that loses a stage is computed again from its tokens. */
const MOST_LOG_BYTES = 64 * MIB;
/** Computing so many again keeps a person waiting. */
const LONG_PREFIX_TOKENS = 256;

/** What this host knows of a sequence. The stages hold its KV cache under its name. */
export interface Trail {
  readonly name: string;
  /** Those that have passed every stage. */
  readonly tokens: number[];
  readonly log: TensorLog;
  /** Of the prompt that it was made for. */
  readonly scope?: string;
}

/** Only prompts of one scope share a prefix, since a hit tells what has been sent before. */
export interface CachedPrompt {
  readonly tokens: readonly number[];
  readonly scope: string;
}

/** The finished sequences that a route's slots may still hold. */
export class PrefixCache {
  /** The longest unused first. */
  private trails: Trail[] = [];

  constructor(private readonly slots: number) {}

  keep(trail: Trail): void {
    this.trails = [...this.trails, trail].slice(-this.slots);
    for (const { log } of this.trails)
      if (sum(this.trails.map((one) => one.log.bytes)) > MOST_LOG_BYTES)
        log.shorten(CHECKED_TOKENS);
  }

  /** The one that a prompt is to go on from, or overwrite. Undefined if it is to get an empty slot. */
  take({ tokens: prompt, scope }: CachedPrompt, activeSequences: number): Trail | undefined {
    const { trails } = this;
    const isFull = activeSequences + trails.length >= this.slots;
    const enough = Math.min(prompt.length - 1, isFull ? LONG_PREFIX_TOKENS : Infinity);
    const [best] = trails
      .filter((trail) => trail.scope === scope)
      .map((trail) => ({ trail, common: commonLength(trail.tokens, prompt) }))
      // One that shares no more than its opening may be a conversation that goes on.
      .filter(
        ({ trail, common }) => common > 0 && common >= Math.min(enough, trail.tokens.length / 2),
      )
      .sort((a, b) => b.common - a.common);
    const taken = best?.trail ?? (isFull ? trails[0] : undefined);
    this.trails = trails.filter((trail) => trail !== taken);
    if (!taken || taken.scope === scope) return taken;
    return { name: taken.name, tokens: [], log: new TensorLog(), scope };
  }
}
