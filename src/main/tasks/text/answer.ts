import type { Score } from '../../../shared/decoder/step.ts';
import { at } from '../../../shared/lists.ts';
import type { Sequence } from '../../engine/sequence.ts';
import { Choice, type ChoiceParts, type Echo, type FinishedChoice, type Growth } from './choice.ts';
import { describeScore, placeInText, type TokenLogprobs } from './logprobs.ts';
import type { Prompt } from './prompt.ts';

export interface AnswerListener {
  /** The generation waits for what these return, so a slow reader slows only itself. */
  readonly onGrowth?: (index: number, growth: Growth) => void | Promise<void>;
  readonly onChoice?: (
    index: number,
    choice: FinishedChoice,
    isLast: boolean,
  ) => void | Promise<void>;
}

/**
 * With int4 weights, one token alone gives other numbers than the last of several. So a prompt that
 * a sequence holds already has this many of its tokens fed again, and gives the logits that it gave then.
 */
const REFED_TOKENS = 2;

/** All that a request asks for: `n` choices for each prompt, in turn on one sequence. */
export class Answer {
  /** How many of the prompts' tokens were not computed again. */
  cachedTokens = 0;
  private readonly finished: FinishedChoice[] = [];
  private choice: Choice | undefined;
  /** Of the prompt whose turn it is. */
  private echo: Echo | undefined;
  private scores: Score[] = [];

  constructor(
    private readonly parts: ChoiceParts,
    private readonly prompts: readonly Prompt[],
    private readonly listener: AnswerListener,
  ) {}

  /** After a failure of the route, it can be called again, and goes on where it was. */
  async finishOn(sequence: Sequence, context: number): Promise<readonly FinishedChoice[]> {
    const { finished, prompts, listener } = this;
    const { n } = this.parts.request;
    while (finished.length < prompts.length * n) {
      const index = finished.length;
      this.choice ??= await this.begin(sequence, at(prompts, Math.floor(index / n)), index);
      const result = await this.choice.finishOn(sequence, context);
      finished.push(result);
      this.choice = undefined;
      this.scores = [];
      await listener.onChoice?.(index, result, finished.length === prompts.length * n);
    }
    return finished;
  }

  private async begin(sequence: Sequence, prompt: Prompt, index: number): Promise<Choice> {
    const { request } = this.parts;
    const number = index % request.n;
    const onGrowth = (growth: Growth): void | Promise<void> =>
      this.listener.onGrowth?.(index, growth);
    if (number === 0) this.echo = request.echo ? await this.echoOf(sequence, prompt) : undefined;
    const held = await sequence.keepCommon(prompt.ids.slice(0, -REFED_TOKENS));
    if (number === 0 && this.scores.length === 0) this.cachedTokens += held;
    const { echo } = this;
    if (echo)
      await onGrowth({ pieces: [{ kind: 'content', text: echo.text }], logprobs: echo.logprobs });
    return new Choice(this.parts, prompt.ids, number, echo, onGrowth);
  }

  private async echoOf(sequence: Sequence, { ids, text: given }: Prompt): Promise<Echo> {
    const { scoring, decode, bytesOf } = this.parts;
    const text = given ?? at(await decode([ids]), 0);
    if (!scoring) return { text, logprobs: [] };
    const { scores } = this;
    while (scores.length < ids.length - 1)
      scores.push(...(await sequence.score(ids, scores.length, scoring)));
    const first = await describeScore({ token: [at(ids, 0), 0], top: [], named: [] }, 0, bytesOf);
    const logprobs: TokenLogprobs[] = [{ ...first, logprob: null }];
    for (const score of scores) logprobs.push(await describeScore(score, 0, bytesOf));
    return { text, logprobs: placeInText(logprobs, text) };
  }
}
