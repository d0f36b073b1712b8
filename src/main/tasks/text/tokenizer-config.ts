// What transformers reads from tokenizer_config.json, and how that changes a tokenizer.json.
import { z } from 'zod';

export type TokenizerConfig = Readonly<Record<string, unknown>>;

const flag = z.boolean().catch(false);
const tokenSchema = z.object({
  /** Only tokenizer.json gives one. */
  id: z.int().optional(),
  content: z.string().min(1),
  single_word: flag,
  lstrip: flag,
  rstrip: flag,
  normalized: z.boolean().optional(),
  special: flag,
});
type Token = z.infer<typeof tokenSchema>;

/** A config gives a token as an object, or as its text alone. */
function tokenOf(value: unknown): Token | undefined {
  return tokenSchema.safeParse(typeof value === 'string' ? { content: value } : value).data;
}

const fieldsOf = (value: unknown): [string, unknown][] =>
  Object.entries(z.record(z.string(), z.unknown()).safeParse(value).data ?? {});

/** transformers gives new ids to the tokens of these names first, in this order. */
const USUAL_NAMES = ['bos', 'eos', 'unk', 'sep', 'pad', 'cls', 'mask'].map(
  (name) => `${name}_token`,
);

/** The special tokens that have a name, such as `eos_token`. A template gets them as variables. */
export function namedTokens(config: TokenizerConfig): Map<string, Token> {
  const fields = new Map([
    ...USUAL_NAMES.map((name): [string, unknown] => [name, undefined]),
    ...Object.entries(config).filter(([name]) => name.endsWith('_token')),
    ...fieldsOf(config.extra_special_tokens),
    ...fieldsOf(config.model_specific_special_tokens),
  ]);
  const tokens = new Map<string, Token>();
  for (const [name, value] of fields) {
    const token = tokenOf(value);
    if (token) tokens.set(name, token);
  }
  return tokens;
}

/** One step of a tokenizer, such as its normalizer. */
type Step = { type?: unknown } & Record<string, unknown>;

/** A tokenizer.json. The library checks the rest of it. */
export interface TokenizerDescription {
  readonly added_tokens?: readonly unknown[];
  readonly normalizer?: Step | null;
  readonly pre_tokenizer?: Step | null;
  readonly post_processor?: Step | null;
  readonly decoder?: Step | null;
}

/** The tokens that are matched whole. The order matters: each token without an id gets the next free id. */
export function addedTokens(description: TokenizerDescription, config: TokenizerConfig): Token[] {
  const tokensIn = (values: readonly unknown[]): Token[] =>
    values.flatMap((value) => tokenOf(value) ?? []);
  const named = [...namedTokens(config).values()];
  const listed = tokensIn([config.extra_special_tokens, config.additional_special_tokens].flat());
  const special = new Set([...named, ...listed].map(({ content }) => content));
  // The keys are ids, which an object lists in ascending order.
  const decoded = tokensIn(fieldsOf(config.added_tokens_decoder).map(([, token]) => token));
  const tokens = new Map<string, Token>();
  for (const token of [...tokensIn(description.added_tokens ?? []), ...decoded])
    tokens.set(token.content, { ...tokens.get(token.content), ...token });
  for (const token of [...named, ...listed])
    if (!tokens.has(token.content)) tokens.set(token.content, token);
  return Array.from(tokens.values(), (token) => {
    const isSpecial = token.special || special.has(token.content);
    return { ...token, special: isSpecial, normalized: token.normalized ?? !isSpecial };
  });
}

/** A step, and those in it if it is a sequence. */
export function stepsOf(step: unknown): Step[] {
  if (typeof step !== 'object' || step === null) return [];
  const { type } = step as Step;
  return type === 'Sequence' ? Object.values(step).flat().flatMap(stepsOf) : [step as Step];
}

const optionalFlag = z.boolean().optional().catch(undefined);
const settingsSchema = z.object({
  tokenizer_class: z.string().catch(''),
  do_lower_case: optionalFlag,
  strip_accents: optionalFlag,
  tokenize_chinese_chars: optionalFlag,
  add_prefix_space: optionalFlag,
});

/**
 * The steps that the config's settings change. transformers 5 also replaces whole steps by those of the
 * tokenizer's class. We don't, since the model was not trained so: SmolLM2 would lose its rule for digits.
 */
function changedSteps(
  { normalizer, pre_tokenizer: splitter }: TokenizerDescription,
  config: TokenizerConfig,
): Partial<TokenizerDescription> {
  const settings = settingsSchema.parse(config);
  const { tokenizer_class: kind, add_prefix_space: addsSpace } = settings;
  if (/^(PreTrainedTokenizer|TokenizersBackend)/.test(kind)) return {};
  if (normalizer?.type === 'BertNormalizer') {
    const lowercase = settings.do_lower_case ?? normalizer.lowercase;
    const strip_accents = settings.strip_accents ?? normalizer.strip_accents;
    const handle_chinese_chars = settings.tokenize_chinese_chars ?? normalizer.handle_chinese_chars;
    return { normalizer: { ...normalizer, lowercase, strip_accents, handle_chinese_chars } };
  }
  if (splitter?.type === 'ByteLevel' && addsSpace !== undefined)
    return { pre_tokenizer: { ...splitter, add_prefix_space: addsSpace } };
  return {};
}

/** One tokenizer.json that behaves as transformers does with both files, but neither truncates nor pads. */
export function configured(
  description: TokenizerDescription,
  config: TokenizerConfig,
): TokenizerDescription & { truncation: null; padding: null } {
  const whole = { ...description, ...changedSteps(description, config) };
  // The library demands fields that files written by hand leave out.
  for (const step of [whole.pre_tokenizer, whole.post_processor, whole.decoder].flatMap(stepsOf)) {
    if (step.type === 'ByteLevel')
      Object.assign(step, { add_prefix_space: false, trim_offsets: true, ...step });
  }
  return {
    ...whole,
    // The library works out the ids for itself.
    added_tokens: addedTokens(description, config).map((token) => ({ id: 0, ...token })),
    truncation: null,
    padding: null,
  };
}
