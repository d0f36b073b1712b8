// Small templates of our own, each with the markers and the traps of a family's published one, and an
// answer as that family's models write it. test/full/published-templates.test.ts tries the real ones.
import { gemma3, gemma4, gpt_oss, qwen3_5 } from '../../src/main/models/families/registry.ts';
import { templateOf } from '../../src/main/tasks/text/chat-template.ts';
import { demandsOf, formatOf } from '../../src/main/tasks/text/constraint.ts';
import type { AddedToken } from '../../src/main/tasks/text/control-tokens.ts';
import { MessageParser } from '../../src/main/tasks/text/message-parser.ts';
import { parseGenerationRequest } from '../../src/main/tasks/text/request.ts';
import { parseWritten } from '../../src/shared/written-json.ts';

const listing = (marker: string) =>
  `{% if tools %}<|start|>Call with ${marker}: {{ tools | tojson }}<|end|>{% endif %}`;
const opening = (more = '') =>
  `{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}${more}{% endif %}`;
const TURNS = '{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}';
const simple = (marker: string) => listing(marker) + TURNS + opening();

/** The system message counts only if the user spoke last. */
const mistral = (call: string) => `{% set said = namespace(count=0) %}
{% for m in messages %}
  {% if m.role == 'system' %}
    {{- raise_exception('One system message, first') if not loop.first -}}
  {% elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id }} {{ m.content }}
  {%- elif m.tool_calls %}
    {% for c in m.tool_calls %}{{ raise_exception('An id has 9 letters') if c.id | length != 9 }}${call}{% endfor %}
  {% else %}
    {{- raise_exception('Roles alternate') if (m.role == 'user') != (said.count is even) or not (m.content or m.role == 'user') -}}
    {% set said.count = said.count + 1 %}
    {% if m.role == 'user' %}[ASK]{{ messages[0].content ~ ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/ASK]
    {%- else %}{{ m.content }}<|end|>{% endif %}
  {% endif %}
{% endfor %}{{ tools | tojson if tools }}`;

export const TEMPLATES = {
  tagged:
    listing('<tool_call>') +
    `{% for m in messages %}<|start|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}` +
    `{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}` +
    opening("{{ '<think></think>\\n' if enable_thinking is false }}"),
  /** It refuses a second system message and a chat without a user, and opens the thoughts itself. */
  xml:
    listing('<tool_call>') +
    `{{ raise_exception('No question') if 'user' not in messages | map(attribute='role') | list }}` +
    `{% for m in messages %}{{ raise_exception('System first') if m.role == 'system' and not loop.first }}<|start|>{{ m.role }}\n{{ m.content }}` +
    `{% for c in m.tool_calls %}<function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}<parameter={{ k }}>{{ v }}{% endfor %}{% endfor %}<|end|>{% endfor %}` +
    opening("<think>{{ '</think>' if enable_thinking is false }}{{ '\\n' }}"),
  /** It shows results only after their calls and within the model's turn, which words beside calls close. */
  delimited:
    `{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}{% set at = namespace(calls=[], closes=false) %}` +
    `{% for m in messages %}{% if m.role == 'tool' %}{% for c in at.calls if c.id == m.tool_call_id %}<|tool_response>{{ c.function.name }}:{{ m.content }}{% endfor %}{{ '<turn|>' if at.closes }}` +
    `{% else %}{% set at.calls = m.tool_calls or [] %}{% set at.closes = m.content %}<|turn>{{ m.role }}\n{{ '<|channel>thought ' ~ m.reasoning ~ '<channel|>' if m.reasoning }}{{ m.content }}` +
    `{% for c in at.calls %}<|tool_call>{{ c.function.name }}{{ c.function.arguments }}{% else %}<turn|>{% endfor %}{% endif %}{% endfor %}` +
    `{{ '<|turn>model\\n' if add_generation_prompt and messages[-1].role != 'tool' }}`,
  /** It drops later system messages and all calls but a message's first, and adds texts that may be missing. */
  harmony: `<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}
{%- for t in tools or [] %}{{ ' ' + t.function.name + ': ' + t.function.description }}
  {%- for p in (t.function.parameters or {}).get('properties', {}).values() if p.enum and p.default is defined %}{{ ', ' + p.default }}{% endfor %}
{%- endfor %}{{ ' ' ~ messages[0].content if messages[0].role == 'system' }}<|end|>
{%- for m in messages if m.role != 'system' %}
  {%- if m.tool_calls %}{{ raise_exception('Words or thoughts') if m.content and m.thinking -}}
    <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|><|start|>assistant to={{ m.tool_calls[0].function | tojson }}<|call|>
  {%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}`,
  listed: mistral('[TOOL_CALLS]{{ c.function | tojson }}{{ c.id }}'),
  named: `{# [THINK] [/THINK] #}${mistral('[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.id }}')}`,
  /** It takes one call in a message. */
  bare:
    listing('"parameters": ') +
    `{% for m in messages %}{{ raise_exception('One call') if m.tool_calls | length > 1 }}<|start|>{{ m.role }}\n{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}<|end|>{% endfor %}` +
    opening(),
  /** These three never show a call. */
  marked: `{{ 'Use <think></think> and <response></response>.' if thinking and messages[0].role != 'system' }}${simple('<|tool_call|>')}`,
  pythonic: simple('<|tool_call_start|>'),
  enclosed:
    `{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}{{ '<|tool|>' + message['tools'] + '<|/tool|>' if message.tools }}<|end|>{% endfor %}` +
    opening(),
  /** It knows no tools and no system message, and demands that roles alternate. */
  strict:
    `{% for m in messages %}{{ raise_exception('Take turns') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}` +
    TURNS +
    opening(),
};

/** The templates that a GGUF file gets if it has none. */
export const OWN_TEMPLATES = Object.fromEntries(
  Object.entries({ gemma3, gemma4, gpt_oss, qwen3_5 }).map(([name, { gguf }]) => [
    name,
    gguf!.tokenizer!([]).chatTemplate!,
  ]),
);

export const MARKERS = [
  ...['<|start|>', '<|end|>', '<|channel|>', '<|message|>', '<|constrain|>', '<|call|>'],
  ...['<|return|>', '<|turn>', '<turn|>', '<|channel>', '<channel|>', '<|tool_call>'],
  ...['<tool_call|>', '<|tool_response>', '<|"|>'],
];

export const tool = (name: string, properties: object, more = {}) => ({
  type: 'function' as const,
  function: {
    name,
    parameters: { type: 'object', properties, required: Object.keys(properties) },
    ...more,
  },
});

export const HELLO = [{ role: 'user' as const, content: 'Hi' }];

/** What a request comes to with a template: its prompt, and how its answer is held to a form and read. */
export function chatWith(
  template: string | Record<string, unknown>,
  fields: object | string = {},
  tokens: readonly AddedToken[] = [],
) {
  const body = typeof fields === 'string' ? parseWritten(fields) : { messages: HELLO, ...fields };
  const request = parseGenerationRequest(body);
  const config = typeof template === 'string' ? { chat_template: template } : template;
  const { text, manner } = templateOf(config, tokens, request.tools.length > 0).promptOf({
    messages: request.messages!,
    tools: request.tools,
    continueFinal: request.continue_final_message,
    variables: request.chat_template_kwargs,
    effort: request.reasoning_effort,
  });
  const demands = demandsOf(request);
  return {
    prompt: text,
    manner,
    format: formatOf(demands, manner)!,
    /** The message that a client puts together from the stream. */
    read(...parts: string[]) {
      const parser = new MessageParser(manner, demands);
      const message = { reasoning: '', content: '', calls: [] as [string, string][] };
      for (const piece of [...parts.flatMap((part) => parser.push(part)), ...parser.flush()]) {
        if (piece.kind === 'call') message.calls[piece.index] = [piece.name, ''];
        else if (piece.kind === 'arguments') message.calls[piece.index][1] += piece.text;
        else message[piece.kind] += piece.text;
      }
      return message;
    },
  };
}
