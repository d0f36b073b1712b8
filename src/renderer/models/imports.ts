import { create } from 'zustand';
import type { Parameters, Result } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import {
  baseNameOf,
  choicesSchema,
  firstSourceOf,
  type ImportChoice,
} from '../../shared/model-sources.ts';
import { SerialQueue, unlessAborted } from '../../shared/waiting.ts';
import { call, desktop } from '../host/bridge.ts';
import { runTask, type TaskOptions, type TaskState } from '../host/task.ts';
import { goTo, usePlace } from '../navigation.ts';

export const SAMPLE = 'the sample';

type Source = Pick<Parameters<'add'>, 'source' | 'only' | 'pick' | 'base' | 'manifest'>;
type Work = (options: TaskOptions) => Promise<void>;

/** What the host must know before it can add a source. */
export type Question = { readonly source: Source } & (
  | { readonly kind: 'manifest'; readonly manifest: unknown }
  | { readonly kind: 'choice'; readonly text: string; readonly choices: readonly ImportChoice[] }
);

export interface Import {
  readonly title: string;
  readonly isFromHub: boolean;
  /** Undefined until the owner chooses. The host then goes by where the model comes from. */
  readonly isPrivate?: boolean;
  /** The question stays until its answer has worked, so that a mistake can be corrected. */
  readonly question?: Question;
  readonly isAdded?: boolean;
  /** Runs it again, after it has failed. */
  readonly retry?: () => void;
}

interface Imports {
  /** The imports that run, have failed or wait for an answer, by a key for their source. */
  readonly imports: ReadonlyMap<string, Import>;
  /** The states of the imports that run or have failed. */
  readonly tasks: ReadonlyMap<string, TaskState>;
  /** What was added since the window last had no import. */
  readonly added: readonly Result<'add'>[];
}

export const useImports = create<Imports>(() => ({
  imports: new Map(),
  tasks: new Map(),
  added: [],
}));

const importOf = (key: string): Import | undefined => useImports.getState().imports.get(key);

/** Whether another pick of the same source is open. A pick's key is its source's, and a further line. */
function hasSiblings(key: string): boolean {
  const firstLine = (text: string): string => text.replace(/\n.*/s, '');
  return [...useImports.getState().imports].some(
    ([other, { isAdded }]) => !isAdded && other !== key && firstLine(other) === firstLine(key),
  );
}

export function changeImport(key: string, change: Partial<Import>): void {
  const { imports } = useImports.getState();
  const current = imports.get(key);
  if (current)
    useImports.setState({ imports: new Map(imports).set(key, { ...current, ...change }) });
}

function setTaskState(key: string, state: TaskState): void {
  const imports = new Map(useImports.getState().imports);
  const tasks = new Map(useImports.getState().tasks).set(key, state);
  if (state.phase === 'idle') tasks.delete(key);
  if (state.phase === 'idle' && !imports.get(key)?.question) imports.delete(key);
  useImports.setState({ imports, tasks });
}

/** Forgets an import that has failed, or that waits for an answer. */
export function dismissImport(key: string): void {
  changeImport(key, { question: undefined });
  setTaskState(key, { phase: 'idle' });
}

export function dismissAdded(name: string): void {
  useImports.setState(({ added }) => ({ added: added.filter((model) => model.name !== name) }));
}

function noteAdded(model: Result<'add'>): void {
  dismissAdded(model.name);
  useImports.setState(({ added }) => ({ added: [...added, model] }));
}

/** Runs an import, unless it is running already. If it was the only one, its model's page opens. */
async function run(key: string, details: Import, work: Work): Promise<void> {
  const before = useImports.getState();
  if (before.tasks.get(key)?.phase === 'running') return;
  const retry = (): void => void run(key, importOf(key) ?? details, work);
  const imports = new Map(before.imports).set(key, { ...details, retry });
  const isFirst = ![...before.tasks.values()].some(({ phase }) => phase === 'running');
  useImports.setState({ imports, added: isFirst ? [] : before.added });
  await runTask(work, (state) => setTaskState(key, state));
  const { screen, model } = usePlace.getState();
  const after = useImports.getState();
  const [added, ...others] = after.added;
  const isWaitingAtList = screen === 'models' && model === undefined;
  if (added && others.length === 0 && after.imports.size === 0 && isWaitingAtList)
    goTo({ screen, model: added.name, isJustAdded: true });
}

/**
 * The host is asked to share a model only once it is added, so nothing is offered while the owner can
 * still choose Private. A public repository's model is shared unasked, so there a switch to Private
 * starts the import again, and its download resumes.
 */
async function addAsChosen(key: string, source: Source, options: TaskOptions): Promise<void> {
  const wasPrivate = importOf(key)?.isPrivate === true;
  const outdated = new AbortController();
  const unsubscribe = useImports.subscribe(({ imports }) => {
    const now = imports.get(key);
    if (now?.isFromHub && now.isPrivate && !wasPrivate) outdated.abort();
  });
  const signal = AbortSignal.any([options.signal, outdated.signal]);
  try {
    const chosen = { private: wasPrivate || undefined, keep_upload: hasSiblings(key) };
    const model = await call('add', { ...source, ...chosen }, { ...options, signal });
    const isPrivate = model.stays_here ?? importOf(key)?.isPrivate ?? model.private;
    if (isPrivate !== model.private) await call('share', { model: model.name, private: isPrivate });
    noteAdded(model);
  } catch (error) {
    if (!outdated.signal.aborted || options.signal.aborted) throw error;
    await addAsChosen(key, source, options);
  } finally {
    unsubscribe();
  }
}

function questionIn(error: unknown, source: Source): Question | undefined {
  if (!(error instanceof StagecoachError)) return undefined;
  if (error.code === 'manifest_needed')
    return { kind: 'manifest', source, manifest: error.proposal };
  if (error.code !== 'choice_needed') return undefined;
  return { kind: 'choice', source, text: error.message, ...choicesSchema.parse(error.proposal) };
}

/** Adds a source, or else leaves the import with the host's question about it. */
async function addOrAsk(key: string, source: Source, options: TaskOptions): Promise<void> {
  try {
    await addAsChosen(key, source, options);
    changeImport(key, { question: undefined, isAdded: true });
  } catch (error) {
    const question = questionIn(error, source);
    if (!question) throw error;
    changeImport(key, { question });
  }
}

const turns = new SerialQueue();

/**
 * A browser has only six connections to a host, so there imports wait in the page. In the app they
 * wait in the host, where they outlast the window.
 */
function inTurn(work: Work): Work {
  if (desktop) return work;
  return (options) => {
    const { signal, onEvent } = options;
    const say = (text: string): void => onEvent({ type: 'progress', progress: { text } });
    say('Waiting for another import');
    const turn = turns.run(() => {
      signal.throwIfAborted();
      say('Reading');
      return work(options);
    });
    return unlessAborted(turn, signal);
  };
}

/** Adds what was dropped or chosen. */
export function startImport(
  key: string,
  title: string,
  sourceOf: (options: TaskOptions) => Source | Promise<Source>,
): void {
  void run(
    key,
    { title, isFromHub: false },
    inTurn(async (options) => addOrAsk(key, await sourceOf(options), options)),
  );
}

export function confirmManifest(key: string, manifest: unknown): void {
  const details = importOf(key);
  const source = details?.question?.source;
  if (source) void run(key, details, (options) => addOrAsk(key, { ...source, manifest }, options));
}

/** Adds some of a source's models. Each becomes an import of its own. */
export function pickModels(key: string, choices: readonly ImportChoice[]): void {
  const details = importOf(key);
  const source = details?.question?.source;
  if (!source) return;
  dismissImport(key);
  for (const choice of choices) {
    const { pick, base, label } = choice;
    const ownKey = `${key}\n${label}`;
    const first = firstSourceOf(choice, source);
    const title = (base ?? first) ? details.title : label;
    const work: Work = async (options) => {
      const isPrivate = importOf(ownKey)?.isPrivate === true || undefined;
      const added = first && (await call('add', { ...first, private: isPrivate }, options));
      await addOrAsk(ownKey, { ...source, pick, base: added?.name ?? base }, options);
    };
    void run(ownKey, { ...details, title, question: undefined }, inTurn(work));
  }
}

/** Adds a Hugging Face id or URL, or a path on the host. */
export function addSource(source: string, isPrivate?: boolean, title = baseNameOf(source)): void {
  const isFromHub = !/^([a-z]:)?[\\/]/i.test(source);
  void run(source, { title, isFromHub, isPrivate }, (options) =>
    addOrAsk(source, { source }, options),
  );
}

export function addSample(): void {
  void run(SAMPLE, { title: SAMPLE, isFromHub: false }, async (options) =>
    noteAdded(await call('add_sample', {}, options)),
  );
}
