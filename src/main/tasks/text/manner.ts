import { THINK_TAGS, type Thinking, type ThoughtStyle } from './thoughts.ts';
import { TAGGED, type Dialect } from './tool-dialects.ts';

/** How a model writes what follows a prompt. It is learned from its template and its tokens. */
export interface Manner {
  readonly dialect: Dialect;
  readonly thoughts: ThoughtStyle;
  readonly thinking: Thinking;
  /** Whether the answer is a row of Harmony's messages. `thoughts` and `thinking` then don't apply. */
  readonly hasChannels: boolean;
  /** The special tokens that the parser must see. */
  readonly markers: readonly number[];
  /** Tokens that end the answer though the model's config may not say so, and tokens that don't though it may. */
  readonly endTokens: readonly number[];
  readonly innerTokens: readonly number[];
  /** Tokens that the model may not choose. */
  readonly barredTokens: readonly number[];
}

/** After a prompt that no template has made. */
export const PLAIN_MANNER: Manner = {
  ...{ dialect: TAGGED, thoughts: THINK_TAGS, thinking: 'never', hasChannels: false },
  ...{ markers: [], endTokens: [], innerTokens: [], barredTokens: [] },
};
