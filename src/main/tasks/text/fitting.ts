// Templates refuse much of what clients send, or drop it without a word: a second system message, a
// late one, two calls at once. So a conversation is tried out with a numbered word after each of its
// texts, and is repaired in as few ways as it takes for all those words to reach the prompt.
import { dictOf, functionOf, roundsOf, type Conversation, type Turn } from './conversation.ts';
import { isDict, type Dict, type Value } from './jinja/values.ts';
import { asJson, writeCalls, type Dialect } from './tool-dialects.ts';

/** Returns the conversation itself if there is nothing for it to do. */
type Repair = (conversation: Conversation, dialect: Dialect) => Conversation;

/** Returns undefined where the template fails. */
type Render = (conversation: Conversation) => string | undefined;

interface Trial {
  readonly repairs: readonly Repair[];
  /** The role of each text that is missing from the prompt. */
  readonly lost: readonly string[];
  readonly loss: number;
}

const ROLES = ['system', 'user', 'assistant', 'tool'];
const PROBES = /probe_\d+_end/gi;

const paragraphs = (...texts: (string | undefined)[]): string => texts.filter(Boolean).join('\n\n');
const said = (role: string, content: string): Turn => ({ role, content, calls: [] });
const isSame = (a: readonly unknown[], b: readonly unknown[]): boolean =>
  a.length === b.length && a.every((item, index) => item === b[index]);

function ofTurns(change: (turns: readonly Turn[], dialect: Dialect) => readonly Turn[]): Repair {
  return (conversation, dialect) => {
    const turns = change(conversation.turns, dialect);
    return isSame(turns, conversation.turns) ? conversation : { ...conversation, turns };
  };
}

function joined(turns: readonly Turn[], joins: (first: Turn, second: Turn) => boolean): Turn[] {
  const result: Turn[] = [];
  for (const turn of turns) {
    const last = result.at(-1);
    if (last?.role !== turn.role || last.calls.length > 0 || !joins(last, turn)) result.push(turn);
    else {
      const thoughts = paragraphs(last.thoughts, turn.thoughts) || undefined;
      result.splice(-1, 1, { ...turn, thoughts, content: paragraphs(last.content, turn.content) });
    }
  }
  return result;
}

/** Gives the user some turns' texts, in their places. Many templates demand that roles alternate, so neighbours join. */
function asUser(turns: readonly Turn[], isMoved: (turn: Turn, index: number) => boolean): Turn[] {
  if (!turns.some(isMoved)) return [...turns];
  const textOf = ({ role, content }: Turn): string =>
    role === 'tool' ? `<tool_response>\n${content}\n</tool_response>` : content;
  const moved = turns.map((turn, index) =>
    isMoved(turn, index) ? said('user', textOf(turn)) : turn,
  );
  return joined(moved, ({ role }) => role === 'user');
}

function countFirstSystems(turns: readonly Turn[]): number {
  const other = turns.findIndex(({ role }) => role !== 'system');
  return other < 0 ? turns.length : other;
}

const joinFirstSystems = ofTurns((turns) => {
  const count = countFirstSystems(turns);
  return [...joined(turns.slice(0, count), () => true), ...turns.slice(count)];
});

/** Moved to the front, such a message would lose its place in time, and void the prefix cache. */
const lateSystemsAsUser = ofTurns((turns) => {
  const count = countFirstSystems(turns);
  return asUser(turns, ({ role }, index) => role === 'system' && index > count);
});

const systemsAsUser = ofTurns((turns) => asUser(turns, ({ role }) => role === 'system'));

const resultsAsUser = ofTurns((turns) => asUser(turns, ({ role }) => role === 'tool'));

/** A client that shortens a conversation may cut a call and keep its result. */
const strayResultsAsUser = ofTurns((turns) => {
  const alone = new Set(roundsOf(turns).map(([turn]) => turn));
  return asUser(turns, (turn) => turn.role === 'tool' && alone.has(turn));
});

const argumentsAsObjects = ofTurns((turns) =>
  turns.map((turn) => {
    if (turn.calls.every(({ values }) => isDict(values))) return turn;
    const calls = turn.calls.map((call) =>
      isDict(call.values) ? call : { ...call, values: dictOf({ arguments: call.values }) },
    );
    return { ...turn, calls };
  }),
);

const wordsBeforeCallsAsThoughts = ofTurns((turns) =>
  turns.map((turn) =>
    turn.calls.length > 0 && turn.content && turn.thoughts
      ? { ...turn, content: '', thoughts: paragraphs(turn.thoughts, turn.content) }
      : turn,
  ),
);

const oneCallAtATime = ofTurns((turns) =>
  roundsOf(turns).flatMap(([turn, results]) => {
    if (turn.calls.length < 2) return [turn, ...results];
    let next = 0;
    const single = turn.calls.flatMap((call, index) => [
      { ...(index === 0 ? turn : said(turn.role, '')), calls: [call] },
      ...(results[next]?.callId === call.id ? results.slice(next, ++next) : []),
    ]);
    return [...single, ...results.slice(next)];
  }),
);

/** The user begins, and has an answer before each further message. */
const alternating = ofTurns((turns) => {
  const isEmptyAnswer = ({ role, content, calls }: Turn): boolean =>
    role === 'assistant' && content === '' && calls.length === 0;
  const kept = turns.filter((turn) => !isEmptyAnswer(turn));
  return joined(kept, ({ role }) => role !== 'tool').flatMap((turn, index, all) => {
    const before = all[index - 1];
    if (turn.role === 'assistant' && (before?.role ?? 'system') === 'system')
      return [said('user', ''), turn];
    const isUnanswered = before?.role === 'tool' || Boolean(before?.calls.length);
    // Mistral's templates refuse an empty answer.
    return turn.role === 'user' && isUnanswered ? [said('assistant', ' '), turn] : [turn];
  });
});

const callsAsText = ofTurns((turns, dialect) =>
  turns.map((turn) => {
    if (turn.calls.length === 0) return turn;
    const content = [turn.content, writeCalls(turn.calls, dialect)].filter(Boolean).join('\n');
    return { ...turn, content, calls: [] };
  }),
);

/** Templates add a default to a string where the parameter has choices, whatever its type. */
function withPrintableDefaults(schema: Value): Value {
  if (!isDict(schema)) return schema;
  const copy: Dict = new Map(Array.from(schema, ([key, one]) => [key, withPrintableDefaults(one)]));
  const given = copy.get('default');
  const hasChoices = copy.has('enum') || copy.has('oneOf');
  if (hasChoices && given !== undefined && typeof given !== 'string')
    copy.set('default', asJson(given));
  return copy;
}

/** Fills in what OpenAI's API leaves optional and templates count on. */
const completeTools: Repair = (conversation) => {
  const tools = conversation.tools.map((tool) => {
    const given = functionOf(tool);
    const parameters = given.get('parameters') ?? dictOf({ type: 'object', properties: new Map() });
    const described: Dict = new Map(given)
      .set('description', given.get('description') ?? '')
      .set('parameters', withPrintableDefaults(parameters));
    return new Map(tool).set('function', described);
  });
  return tools.length > 0 ? { ...conversation, tools } : conversation;
};

const toolsAsText: Repair = (conversation, dialect) => {
  const [first, ...others] = conversation.turns;
  if (conversation.tools.length === 0 || !first) return conversation;
  const example = { id: undefined, name: 'NAME', values: dictOf({ PARAMETER: 'VALUE' }) };
  const guide = [
    'These tools are at your service:',
    ...conversation.tools.map((tool) => asJson(functionOf(tool), [',', ':'])),
    'When one would help, call it like this, and its result will follow:',
    writeCalls([example], dialect),
  ].join('\n');
  // Some templates refuse a system message, so none is added.
  const parts = first.role === 'system' ? [first.content, guide] : [guide, first.content];
  return { turns: [{ ...first, content: paragraphs(...parts) }, ...others], tools: [] };
};

/** From the mildest on. Together they leave only a user and an assistant who take turns. */
const REPAIRS: readonly Repair[] = [
  ...[joinFirstSystems, lateSystemsAsUser, completeTools, argumentsAsObjects],
  ...[wordsBeforeCallsAsThoughts, strayResultsAsUser, oneCallAtATime, systemsAsUser, alternating],
  ...[callsAsText, resultsAsUser, toolsAsText, alternating],
];

function repaired(from: Conversation, repairs: readonly Repair[], dialect: Dialect): Conversation {
  return repairs.reduce((conversation, repair) => repair(conversation, dialect), from);
}

/** For a template that knows no tools: the tools, calls and results become the text of plain messages. */
export function spelledOut(conversation: Conversation, dialect: Dialect): Conversation {
  return repaired(conversation, [callsAsText, resultsAsUser, toolsAsText], dialect);
}

/**
 * A template that only counts turns lets a late system message through in the assistant's place, and
 * writes a role that its model has never seen. Only a template that takes one anywhere gets any.
 */
function takesLateSystems(render: Render): boolean {
  const turns = ['user', 'assistant', 'system', 'user'].map((role) => said(role, `${role}_probe`));
  return render({ turns, tools: [] })?.includes('system_probe') === true;
}

/** The conversation with a word after each text that must not be lost, and the role that each word belongs to. */
function withProbes({ turns, tools }: Conversation): [Conversation, Map<string, string>] {
  const roles = new Map<string, string>();
  const probed = (text: string, role: string): string => {
    const word = `probe_${roles.size}_end`;
    roles.set(word, role);
    return text + word;
  };
  const probedTurns = turns.map(({ role, content, calls, ...others }) => ({
    ...others,
    role,
    // Templates may take the words before a call for thoughts, which they drop on purpose.
    content: content === '' || calls.length > 0 ? content : probed(content, role),
    calls: calls.map((call) => ({ ...call, name: probed(call.name, 'assistant') })),
  }));
  const probedTools = tools.map((tool) => {
    const name = probed(functionOf(tool).get('name') as string, 'tool');
    return new Map(tool).set('function', new Map(functionOf(tool)).set('name', name));
  });
  return [{ turns: probedTurns, tools: probedTools }, roles];
}

/** The conversation as it is, if the template takes it whole; or else with the repairs that lose the least. */
export function fitted(sent: Conversation, dialect: Dialect, render: Render): Conversation {
  const moved = lateSystemsAsUser(sent, dialect);
  const conversation = moved === sent || takesLateSystems(render) ? sent : moved;
  const [probed, roles] = withProbes(conversation);
  const trial = (repairs: readonly Repair[]): Trial => {
    const prompt = render(repaired(probed, repairs, dialect));
    const found = new Set(prompt?.match(PROBES)?.map((word) => word.toLowerCase()));
    const lost = [...roles].filter(([word]) => !found.has(word)).map(([, role]) => role);
    return { repairs, lost, loss: prompt === undefined ? Infinity : lost.length };
  };
  let best = trial([]);
  let [state, tried] = [probed, best.repairs];
  for (const repair of REPAIRS) {
    if (best.loss === 0) break;
    const before = state;
    state = repair(state, dialect);
    if (state === before) continue;
    const next = trial((tried = [...tried, repair]));
    if (next.loss < best.loss) best = next;
  }
  // The last repair has helped. Those before it may have been idle.
  for (let index = best.repairs.length - 2; index >= 0; index--) {
    const without = trial(best.repairs.toSpliced(index, 1));
    if (without.loss <= best.loss) best = without;
  }
  const unknown = best.lost.find((role) => !ROLES.includes(role));
  if (unknown !== undefined && best.loss < Infinity)
    throw new Error(`it drops messages with the role "${unknown}"`);
  return repaired(conversation, best.repairs, dialect);
}
