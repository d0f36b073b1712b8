import { createHash } from 'node:crypto';
import type {
  DraftToken,
  MultiStep,
  Sampling,
  Scoring,
  Step,
  TranscriptRules,
} from '../../shared/decoder/step.ts';
import { StagecoachError } from '../../shared/errors.ts';

/** Far below any logit, yet finite, so that it can be chosen where a mask leaves nothing else. */
export const FORBIDDEN = -1e30;
/** Waking the host and the client takes up to 2 ms from the worker. Text that comes this often still flows. */
const MULTI_STEP_MS = 100;

/** What a step asks of the model's head. No other stage is told. */
export interface HeadOrder extends Pick<
  Step,
  'sampling' | 'draft' | 'multiStep' | 'scoring' | 'hidden_state'
> {
  readonly mask?: Uint8Array;
}

/** Says which tokens may come next. It is told each token once, and null at an answer's start. */
export interface Constraint {
  maskAfter(token: number | null): Promise<{ mask: Uint8Array; mayEnd: boolean }>;
}

export interface SamplingParams extends Omit<Sampling, 'seen' | 'draw' | 'transcript'> {
  readonly transcript?: Omit<TranscriptRules, 'written'>;
  readonly frequency_penalty: number;
  readonly presence_penalty: number;
  readonly seed: string;
  readonly maxTokens: number;
  /** The tokens that end the answer, each with the number of tokens that must come before it. */
  readonly endTokens: ReadonlyMap<number, number>;
  readonly constraint?: Constraint;
  readonly scoring?: Scoring;
  readonly returnsHiddenState?: boolean;
}

export const GREEDY: SamplingParams = {
  ...{ temperature: 0, top_k: 0, top_p: 1, min_p: 0, bias: [], seed: '' },
  ...{ repetition_penalty: 1, frequency_penalty: 0, presence_penalty: 0 },
  ...{ maxTokens: 1, endTokens: new Map() },
};

/** The host's half of sampling: from one answer's tokens so far, the head's order for the next. */
export class Sampler {
  /** Undefined until `prepare` has made it, and once the answer has ended. */
  order: HeadOrder | undefined;
  /** Whether the answer has come to its own end, and not just to its limit. */
  isComplete = false;
  private readonly seen: Set<number>;
  private readonly counts = new Map<number, number>();
  private readonly written: number[] = [];

  constructor(
    readonly params: SamplingParams,
    prompt: readonly number[],
  ) {
    this.seen = new Set(prompt);
  }

  private get generated(): number {
    return this.written.length;
  }

  get hasEnded(): boolean {
    return this.isComplete || this.generated >= this.params.maxTokens;
  }

  /** How many tokens a step may give beyond its first. None if each needs a mask, or has figures of its own. */
  get lookahead(): number {
    const { constraint, scoring, returnsHiddenState, maxTokens } = this.params;
    return (constraint ?? scoring ?? returnsHiddenState) ? 0 : maxTokens - this.generated - 1;
  }

  add(token: number): void {
    this.seen.add(token);
    this.counts.set(token, (this.counts.get(token) ?? 0) + 1);
    this.written.push(token);
    this.order = undefined;
    this.isComplete = this.params.endTokens.has(token);
  }

  /** Makes `order`: at once, or under a constraint by the time that the returned promise resolves. */
  prepare(): Promise<void> | undefined {
    if (this.hasEnded) return undefined;
    const { constraint, scoring, returnsHiddenState } = this.params;
    const order = { sampling: this.next(), scoring, hidden_state: returnsHiddenState || undefined };
    if (constraint) return this.constrain(order, constraint);
    this.order = order;
    return undefined;
  }

  /** The start of a proposal: up to an end token, or to the place from which one becomes allowed. */
  draftOf(tokens: readonly number[]): DraftToken[] {
    const { frequency_penalty: frequency, presence_penalty: presence, endTokens } = this.params;
    const draft: DraftToken[] = [];
    for (const [index, token] of tokens.entries()) {
      const place = this.generated + index + 1;
      if (endTokens.has(token) || this.allowsEndFrom(place)) break;
      const isNew = !this.counts.has(token) && tokens.indexOf(token) === index;
      draft.push({ token, penalty: -frequency - (isNew ? presence : 0), draw: this.drawAt(place) });
    }
    return draft;
  }

  /** For up to `most` tokens after the next. Undefined if the head can't work out their settings alone. */
  multiStep(most: number): MultiStep | undefined {
    const { frequency_penalty: frequency, presence_penalty: presence, endTokens } = this.params;
    if (frequency !== 0 || presence !== 0) return undefined;
    const draws: number[] = [];
    for (let place = this.generated + 1; draws.length < most && !this.allowsEndFrom(place); place++)
      draws.push(this.drawAt(place));
    return draws.length > 0 ? { draws, ends: [...endTokens.keys()], ms: MULTI_STEP_MS } : undefined;
  }

  private next(): Sampling {
    const { temperature, top_k, top_p, min_p, repetition_penalty, endTokens } = this.params;
    const { frequency_penalty: frequency, presence_penalty: presence } = this.params;
    const bias = [...this.params.bias];
    if (frequency !== 0 || presence !== 0)
      for (const [token, count] of this.counts) bias.push([token, -count * frequency - presence]);
    for (const [token, least] of endTokens)
      if (this.generated < least) bias.push([token, FORBIDDEN]);
    const seen = repetition_penalty === 1 ? [] : [...this.seen];
    const draw = this.drawAt(this.generated);
    const rules = this.params.transcript;
    return {
      ...{ temperature, top_k, top_p, min_p, repetition_penalty, seen, bias, draw },
      ...(rules && { transcript: { ...rules, written: [...this.written] } }),
    };
  }

  private async constrain(order: HeadOrder, constraint: Constraint): Promise<void> {
    const { mask, mayEnd } = await constraint.maskAfter(this.written.at(-1) ?? null);
    for (const token of this.params.endTokens.keys()) {
      const [index, bit] = [token >> 3, 1 << (token & 7)];
      mask[index] = ((mask[index] ?? 0) & ~bit) | (mayEnd ? bit : 0);
    }
    if (mask.some(Boolean)) this.order = { ...order, mask };
    // A model may have no end token.
    else if (mayEnd) this.isComplete = true;
    else {
      throw new StagecoachError(
        'constraint_unmet',
        `After ${this.generated} tokens, the model has none that the constraint allows.`,
        'Try again, or loosen the constraint; see docs/constraints.md.',
      );
    }
  }

  private allowsEndFrom(place: number): boolean {
    return [...this.params.endTokens.values()].includes(place);
  }

  /** It depends on the seed and the place alone, so drafts, batches and recovery can't change a text. */
  private drawAt(place: number): number {
    if (this.params.temperature === 0) return 0;
    const hash = createHash('sha256').update(`${this.params.seed}/${place}`);
    return hash.digest().readUIntBE(0, 6) / 2 ** 48;
  }
}
