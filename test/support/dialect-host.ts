// A host whose small models recite known answers, for the tests of the API's dialects.
import { afterAll, onTestFinished, vi } from 'vitest';
import { HEARTBEAT_INTERVAL_MS } from '../../src/main/api/live-stream.ts';
import { StagecoachError } from '../../src/shared/errors.ts';
import { TEMPLATES } from './chat-formats.ts';
import { startHost } from './host.ts';
import { reciter } from './reciter.ts';

export const CALL_ARGUMENTS = '{"city": "Bern", "day": 12.50}';
export const WEATHER = {
  type: 'object',
  properties: { city: { type: 'string' }, day: { type: 'number' } },
  required: ['city', 'day'],
};
const THOUGHTS = ['<think>', '\nLet me', ' see.\n', '</think>', '\n\nOne', ' moment.'];
const [first, second] = CALL_ARGUMENTS.split('Be');
const CALL = [
  `\n<tool_call>\n{"name": "weather", "arguments": ${first}`,
  `Be${second}}\n</tool_call>`,
];

/** "talker" thinks "Let me see." and says "One moment.". "caller" then calls the tool "weather". */
export async function dialectHost() {
  const own = await startHost({ context: 1024 });
  afterAll(own.close);
  const { engine } = own.host;
  const addReciter = (name: string, pieces: string[], template: string = TEMPLATES.tagged) =>
    own.call('add', { source: reciter(pieces, template), name, quantize: 'none' });
  await addReciter('talker', THOUGHTS);
  await addReciter('caller', [...THOUGHTS, ...CALL]);
  const starts = vi.spyOn(engine, 'start');
  return {
    ...own,
    addReciter,
    /** The status and the JSON of a reply. */
    async ask(route: string, body: unknown, init?: RequestInit) {
      const response = await own.post(route, body, init);
      return { status: response.status, ...(await response.json()) };
    },
    /** The text that a model read last. */
    async lastPrompt() {
      const [sequence, tokens] = starts.mock.lastCall!;
      const response = await own.post('/detokenize', {
        model: sequence.options.model.name,
        tokens,
      });
      return (await response.json()).prompt as string;
    },
    /** Holds the next request in the queue or in its prompt for three heartbeats, and then lets it go on or fail. */
    stall(where: 'queue' | 'prompt', fails = false) {
      const { setInterval } = globalThis;
      const { promise: beaten, resolve } = withResolvers();
      let beats = 0;
      const timers = vi.spyOn(globalThis, 'setInterval').mockImplementation((act, ms) => {
        if (ms !== HEARTBEAT_INTERVAL_MS) return setInterval(act, ms);
        return setInterval(() => (act(), isHeld && ++beats === 3 && resolve()), 20);
      });
      let isHeld = false;
      const hold = async () => {
        isHeld = true;
        await beaten;
        if (fails) throw new StagecoachError('peer_failed', 'The peer is gone.', '');
      };
      const [turn, run] = [engine.turn.bind(engine), engine.run.bind(engine)];
      const held =
        where === 'queue'
          ? vi.spyOn(engine, 'turn').mockImplementation((...all) => hold().then(() => turn(...all)))
          : vi.spyOn(engine, 'run').mockImplementation(async function* (...all) {
              await hold();
              yield* run(...all);
            });
      onTestFinished(() => [timers, held].forEach((spy) => spy.mockRestore()));
    },
  };
}

function withResolvers() {
  let resolve!: () => void;
  const promise = new Promise<void>((done) => (resolve = done));
  return { promise, resolve };
}

/** The data of a stream's events, each of which must be named after its type. */
export async function eventsIn(response: Response) {
  return (await response.text())
    .trim()
    .split('\n\n')
    .map((lines) => {
      const [, name, data] = /^event: (.*)\ndata: (.*)$/.exec(lines)!;
      const event = JSON.parse(data);
      if (event.type !== name) throw new Error(`The event ${name} has the type ${event.type}`);
      return event;
    });
}

/** The types of events, with each run of one type as one. */
export const typesOf = (events: { type: string }[]) =>
  events.map(({ type }) => type).filter((type, index, all) => type !== all[index - 1]);
