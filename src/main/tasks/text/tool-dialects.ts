// The ways in which models write their calls, and how to tell from a template which one it teaches.
import { DELIMITER, XML } from './call-arguments.ts';
import type { Notation } from './grammar/format.ts';
import { dumps, str } from './jinja/printing.ts';
import { isDict, isList, type Value } from './jinja/values.ts';

/** A fixed text; or the usual text, with a pattern for all that models write in its place. */
export type Phrase = string | { readonly usual: string; readonly pattern: string };

/** Calls are written as: `opening`, a name, `header`, arguments; more after a `separator`; then `closing`. */
export interface Dialect {
  /** Once the model has written one of these, a grammar holds it to a valid call. Each starts an `opening`. */
  readonly triggers: readonly string[];
  readonly opening: Phrase;
  readonly header: Phrase;
  readonly notation: Notation;
  /** Null if an answer has only one call. */
  readonly separator: Phrase | null;
  readonly closing: Phrase;
  /** What in these phrases may be a token of its own. */
  readonly markers: readonly string[];
  /** The tokens with which the model ends an answer to wait for results. */
  readonly ends?: readonly string[];
}

const varying = (text: string, { source }: RegExp): Phrase => ({ usual: text, pattern: source });
const usual = (phrase: Phrase): string => (typeof phrase === 'string' ? phrase : phrase.usual);
const NAME_KEY = '{"name": "';
const JSON_CALL = { header: '", "arguments": ', notation: 'json' } as const;

/** Of Hermes, Qwen 2.5 and 3, SmolLM3 and Granite 4. */
export const TAGGED: Dialect = {
  ...JSON_CALL,
  triggers: ['<tool_call>'],
  opening: `<tool_call>\n${NAME_KEY}`,
  separator: `}\n</tool_call>\n<tool_call>\n${NAME_KEY}`,
  closing: '}\n</tool_call>',
  markers: ['<tool_call>', '</tool_call>'],
};

/** Of Qwen3-Coder and Qwen3.5. The former often leaves out the first tag. */
const TAGGED_XML: Dialect = {
  triggers: ['<tool_call>', '<function='],
  opening: varying('<tool_call>\n<function=', /(<tool_call>\n)?<function=/),
  header: '',
  notation: 'xml',
  separator: '\n</tool_call>\n<tool_call>\n<function=',
  closing: '\n</tool_call>',
  markers: TAGGED.markers,
};

/** Of Mistral, up to Nemo. The id that a model adds is not kept. */
const LISTED: Dialect = {
  ...JSON_CALL,
  triggers: ['[TOOL_CALLS]'],
  opening: varying(`[TOOL_CALLS] [${NAME_KEY}`, /\[TOOL_CALLS\] ?\[\{"name": "/),
  separator: varying(`}, ${NAME_KEY}`, /(, "id": "\w{9}")?\}, \{"name": "/),
  closing: varying('}]', /(, "id": "\w{9}")?\}\]/),
  markers: ['[TOOL_CALLS]'],
};

/** Of Mistral, from Small 3.2 on. */
const NAMED: Dialect = {
  triggers: ['[TOOL_CALLS]'],
  opening: '[TOOL_CALLS]',
  header: varying('[ARGS]', /(\[CALL_ID\]\w{9})?\[ARGS\]/),
  notation: 'compact',
  separator: '[TOOL_CALLS]',
  closing: '',
  markers: ['[TOOL_CALLS]', '[CALL_ID]', '[ARGS]'],
};

/** Of Llama 3. */
const BARE: Dialect = {
  triggers: [NAME_KEY, '{"type": "function", "name": "', '<|python_tag|>'],
  opening: varying(NAME_KEY, /(<\|python_tag\|>)?\{("type": "function", )?"name": "/),
  header: '", "parameters": ',
  notation: 'json',
  separator: null,
  closing: '}',
  markers: ['<|python_tag|>'],
  ends: ['<|eom_id|>'],
};

/** Of Granite 3, whose version 3.1 spells its marker without the bars. */
const MARKED_LIST: Dialect = {
  ...JSON_CALL,
  triggers: ['<|tool_call|>', '<tool_call>'],
  opening: varying(`<|tool_call|>[${NAME_KEY}`, /(<\|tool_call\|>|<tool_call>) ?\[\{"name": "/),
  separator: `}, ${NAME_KEY}`,
  closing: '}]',
  markers: ['<|tool_call|>', '<tool_call>'],
};

/** Of Phi-4-mini. */
const ENCLOSED_LIST: Dialect = {
  ...MARKED_LIST,
  triggers: ['<|tool_call|>', 'functools['],
  opening: varying(`<|tool_call|>[${NAME_KEY}`, /(<\|tool_call\|>|functools)\[\{"name": "/),
  closing: varying('}]<|/tool_call|>', /\}\](<\|\/tool_call\|>)?/),
  markers: ['<|tool_call|>', '<|/tool_call|>'],
};

/** Of LFM2. */
const PYTHONIC: Dialect = {
  triggers: ['<|tool_call_start|>'],
  opening: '<|tool_call_start|>[',
  header: '',
  notation: 'python',
  separator: ', ',
  closing: ']<|tool_call_end|>',
  markers: ['<|tool_call_start|>', '<|tool_call_end|>'],
};

/** Of Gemma 4. */
const DELIMITED: Dialect = {
  triggers: ['<|tool_call>'],
  opening: '<|tool_call>call:',
  header: '',
  notation: 'delimited',
  separator: '<tool_call|><|tool_call>call:',
  closing: '<tool_call|>',
  markers: ['<|tool_call>', '<tool_call|>', DELIMITER],
  ends: ['<|tool_response>'],
};

/** Of gpt-oss: a message to the tool, in Harmony. The tool is named before or after the channel. */
export const ADDRESSED: Dialect = {
  triggers: [' to=functions.'],
  opening: varying(' to=functions.', /(<\|channel\|>(commentary|analysis))? to=functions\./),
  header: varying(
    '<|channel|>commentary json<|message|>',
    /(<\|channel\|>(commentary|analysis))?(( | ?<\|constrain\|>)(json|code))?<\|message\|>/,
  ),
  notation: 'compact',
  separator: null,
  closing: '',
  markers: ['<|channel|>', '<|constrain|>', '<|message|>'],
  ends: ['<|call|>'],
};

/** Each dialect with the texts that give it away. The first whose texts are all in a template counts. */
const SIGNS: readonly (readonly [Dialect, ...string[]])[] = [
  [ADDRESSED, '<|channel|>', '<|message|>'],
  [DELIMITED, '<|tool_call>'],
  [TAGGED_XML, '<tool_call>', '<function=', '<parameter='],
  [PYTHONIC, '<|tool_call_start|>'],
  [ENCLOSED_LIST, '<|/tool|>'],
  [MARKED_LIST, '<|tool_call|>'],
  [MARKED_LIST, '<|start_of_role|>available_tools'],
  [NAMED, '[TOOL_CALLS]', '[ARGS]'],
  [LISTED, '[TOOL_CALLS]'],
];

/** The dialect that a template teaches, unless it has no tools, or writes them in another way. */
export function dialectOf(
  template: string,
  hasToken: (text: string) => boolean,
): Dialect | undefined {
  if (!/\btools\b/.test(template)) return undefined;
  const [known] =
    SIGNS.find(([, ...signs]) => signs.every((sign) => template.includes(sign))) ?? [];
  if (known || /<function=|<arg_key>/.test(template)) return known;
  if (template.includes('<tool_call>')) return TAGGED;
  // Some templates list the tools and never show a call.
  if (PYTHONIC.triggers.every(hasToken)) return PYTHONIC;
  return template.includes('"parameters": ') ? BARE : undefined;
}

/** For a model whose template teaches none. */
export function dialectToTeach(hasToken: (text: string) => boolean): Dialect {
  return PYTHONIC.triggers.every(hasToken) ? PYTHONIC : TAGGED;
}

/** The starts by which a call of these tools differs from an answer in JSON, which may have a "name" too. */
export function callStarts({ triggers, header }: Dialect, names: readonly string[]): string[] {
  return triggers.flatMap((trigger) =>
    trigger.startsWith('{') ? names.map((name) => trigger + name + usual(header)) : trigger,
  );
}

/** Mistral's templates refuse any other length of a call's id. */
export function idLengthOf(dialect: Dialect): number | undefined {
  return dialect === LISTED || dialect === NAMED ? 9 : undefined;
}

export interface Call {
  readonly id: string | undefined;
  readonly name: string;
  /** A text, if the arguments were no JSON. */
  readonly values: Value;
}

export function asJson(value: Value, [comma, colon] = [', ', ': ']): string {
  return dumps(value, { comma, colon, indent: undefined, isAscii: false, sortsKeys: false });
}

function asDelimited(value: Value): string {
  if (typeof value === 'string') return DELIMITER + value + DELIMITER;
  if (isList(value)) return `[${value.map(asDelimited).join()}]`;
  if (!isDict(value)) return asJson(value);
  return `{${Array.from(value, ([key, one]) => `${str(key)}:${asDelimited(one)}`).join()}}`;
}

function writeArguments(values: Value, notation: Notation): string {
  if (!isDict(values)) return typeof values === 'string' ? values : asJson(values);
  const each = (write: (name: string, value: Value) => string): string[] =>
    Array.from(values, ([name, value]) => write(str(name), value));
  switch (notation) {
    case 'python': {
      const literal = (value: Value): string =>
        value === null || typeof value === 'boolean' ? str(value) : asJson(value);
      return `(${each((name, value) => `${name}=${literal(value)}`).join(', ')})`;
    }
    case 'xml': {
      const tags = each((name, value) => {
        const text = typeof value === 'string' ? value : asJson(value);
        return `${XML.beforeName}${name}${XML.afterName}${text}\n${XML.afterValue}`;
      });
      return XML.afterName + tags.join('') + XML.end;
    }
    case 'delimited':
      return asDelimited(values);
    default:
      return asJson(values);
  }
}

/** Calls as the model would have written them, for a template that doesn't write them itself. */
export function writeCalls(calls: readonly Call[], dialect: Dialect): string {
  const [opening, closing] = [usual(dialect.opening), usual(dialect.closing)];
  const written = calls.map(
    ({ name, values }) => name + usual(dialect.header) + writeArguments(values, dialect.notation),
  );
  return opening + written.join(usual(dialect.separator ?? `${closing}\n${opening}`)) + closing;
}
