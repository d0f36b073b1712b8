// Conversations that clients send and templates don't expect. Each word in capitals must reach the prompt.
export const said = (role: string, content: unknown) => ({ role, content });
export const answer = (content: string) => said('assistant', content);
export const result = (id: string | undefined, content: unknown) => ({
  ...said('tool', content),
  tool_call_id: id,
});
export const asked = (
  content: string | null,
  ...calls: [id: string | undefined, name: string, values: string][]
) => ({
  ...said('assistant', content),
  tool_calls: calls.map(([id, name, values]) => ({
    ...{ id, type: 'function' },
    function: { name, arguments: values },
  })),
});

const [system, user] = ['system', 'user'].map((role) => (text: string) => said(role, text));
const level = { type: 'integer', enum: [1, 2], default: 1 };
const tools = [
  { type: 'function', function: { name: 'LOOK', parameters: { properties: { level } } } },
  { type: 'function', function: { name: 'TIME', description: null, parameters: null } },
];
const [look, time] = ['LOOK', 'TIME'].map(
  (name) =>
    [`call_${name.toLowerCase()}_0123456789`, name, '{"level": 2}'] as [string, string, string],
);

const REQUESTS = {
  'several system messages': {
    messages: [system('RULES'), said('developer', [{ type: 'text', text: 'STYLE' }]), user('ASK')],
  },
  'late system messages': {
    messages: [
      user('ASK'),
      system('NOTE'),
      answer('REPLY'),
      system('MORE'),
      user('AGAIN'),
      system('LAST'),
    ],
  },
  'only a system message': { messages: [system('RULES')] },
  'a greeting first': { messages: [system('RULES'), answer('WELCOME'), user('ASK')] },
  'an answer first': { messages: [answer('WELCOME'), user('ASK')] },
  'one role twice': {
    messages: [user('ASK'), user('AGAIN'), answer('REPLY'), answer('MORE'), user('LAST')],
  },
  'an empty answer': { messages: [user('ASK'), answer(''), user('AGAIN')] },
  'two calls, whose results come last': {
    tools,
    messages: [
      ...[system('RULES'), user('ASK'), asked(null, look, time)],
      ...[result(time[0], [{ type: 'text', text: 'NOON' }]), result(look[0], 'FOUND')],
    ],
  },
  'words and thoughts with a call, and a reminder after its result': {
    tools,
    messages: [
      ...[system('RULES'), user('ASK'), { ...asked('Wait.', look), reasoning_content: 'Hm.' }],
      ...[result(look[0], 'FOUND'), system('NOTE')],
    ],
  },
  'a question right after a result': {
    tools,
    messages: [user('ASK'), asked(null, look), result(look[0], 'FOUND'), user('AGAIN')],
  },
  'a call that was cut short, and one without a result': {
    messages: [
      ...[user('ASK'), asked(null, ['a', 'LOOK', '{"lev']), result('a', 'FAILED')],
      ...[asked(null, time), user('AGAIN')],
    ],
  },
  'a result without its call': {
    tools,
    messages: [system('RULES'), result('a', 'FOUND'), user('ASK')],
  },
};

export const AWKWARD = Object.fromEntries(
  Object.entries(REQUESTS).map(([name, request]) => [
    name,
    { request, words: JSON.stringify(request).match(/[A-Z]{3,}/g)! },
  ]),
);
