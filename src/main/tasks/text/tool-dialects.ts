/** What a model writes around its thoughts, before any call. */
export const THINKING = { begin: '<think>', end: '</think>' };

/**
 * How a model writes its calls: `opening`, then calls with `separator` between them, then `closing`.
 * A call is `{"name": "NAME", "KEY": ARGUMENTS}`.
 */
export interface Dialect {
  /** Once the model has written this text, a grammar holds it to a valid call. */
  readonly trigger: string;
  readonly opening: string;
  /** Null if the template takes one call in a message. */
  readonly separator: string | null;
  readonly closing: string;
  readonly key: string;
}

export const CALL_START = '{"name": "';

/** Of Hermes, Qwen 2.5 and 3, and SmolLM3. Our own prompt teaches it to a model whose template has no tools. */
export const TAGGED: Dialect = {
  trigger: '<tool_call>',
  opening: '<tool_call>\n',
  separator: '\n</tool_call>\n<tool_call>\n',
  closing: '\n</tool_call>',
  key: 'arguments',
};

/** Of Mistral. */
export const LISTED: Dialect = {
  trigger: '[TOOL_CALLS]',
  opening: '[TOOL_CALLS] [',
  separator: ', ',
  closing: ']',
  key: 'arguments',
};

/** Of Llama 3. */
const BARE: Dialect = {
  trigger: CALL_START,
  opening: '',
  separator: null,
  closing: '',
  key: 'parameters',
};

/** The dialect that a template teaches, unless it has no tools, or writes them in another way. */
export function dialectOf(template: string): Dialect | undefined {
  if (!/\btools\b/.test(template) || /<function=|<arg_key>|\[ARGS\]/.test(template))
    return undefined;
  if (template.includes(TAGGED.trigger)) return TAGGED;
  if (template.includes(LISTED.trigger)) return LISTED;
  return template.includes('"parameters": ') ? BARE : undefined;
}
