import { create } from 'zustand';
import { UPLOAD_PREFIX, type Parameters } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { ModelSummary } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { runTask, type TaskOptions, type TaskState } from '../host/task.ts';
import { goTo, usePlace } from '../navigation.ts';

const KEEPS_PRIVATE = 'keeps-private';
export const SAMPLE = 'the sample';

type Source = Pick<Parameters<'add'>, 'source' | 'only' | 'manifest'>;

/** Several graphs, and the manifest that the host suggests for them. */
export type Proposal = Source & { readonly manifest: unknown };

interface Imports {
  /** Those that run, or have failed since the last one began, by what they import. */
  readonly tasks: ReadonlyMap<string, TaskState>;
  readonly proposals: ReadonlyMap<string, Proposal>;
  /** The choice for the next imports, and for those that are under way. */
  readonly keepsPrivate: boolean;
}

export const useImports = create<Imports>(() => ({
  tasks: new Map(),
  proposals: new Map(),
  keepsPrivate: localStorage.getItem(KEEPS_PRIVATE) === 'true',
}));

export function setKeepsPrivate(keepsPrivate: boolean): void {
  localStorage.setItem(KEEPS_PRIVATE, String(keepsPrivate));
  useImports.setState({ keepsPrivate });
}

export function setImportState(subject: string, state: TaskState): void {
  const tasks = new Map(useImports.getState().tasks).set(subject, state);
  if (state.phase === 'idle') tasks.delete(subject);
  useImports.setState({ tasks });
}

async function startImport(
  subject: string,
  add: (options: TaskOptions) => Promise<ModelSummary | undefined>,
): Promise<void> {
  const running = new Map(
    [...useImports.getState().tasks].filter(([, { phase }]) => phase === 'running'),
  );
  if (running.has(subject)) return;
  useImports.setState({ tasks: running });
  let added: ModelSummary | undefined;
  await runTask(
    async (options) => (added = await add(options)),
    (state) => setImportState(subject, state),
  );
  const { screen, model } = usePlace.getState();
  const isWaitingAtList = screen === 'models' && model === undefined;
  if (added && isWaitingAtList && useImports.getState().tasks.size === 0) {
    goTo({ screen, model: added.name, isJustAdded: true });
  }
}

/**
 * A switch to Private starts the import again, and a download resumes. Told only afterwards, the
 * host would offer the model meanwhile, and for good if the window had been closed.
 */
async function addAsChosen(source: Source, options: TaskOptions): Promise<ModelSummary> {
  const wasPrivate = useImports.getState().keepsPrivate;
  // Left unsaid rather than false, so that a model that replaces a private one stays private.
  const privacy = wasPrivate ? { private: true } : {};
  // An upload goes with its cancelled import; and that import never outlasts the page.
  const canRestart = !wasPrivate && !source.source.startsWith(UPLOAD_PREFIX);
  const outdated = new AbortController();
  const unsubscribe = useImports.subscribe(({ keepsPrivate }) => {
    if (keepsPrivate && canRestart) outdated.abort();
  });
  const signal = AbortSignal.any([options.signal, outdated.signal]);
  try {
    const model = await call('add', { ...source, ...privacy }, { ...options, signal });
    const { keepsPrivate } = useImports.getState();
    if (keepsPrivate !== wasPrivate)
      await call('share', { model: model.name, private: keepsPrivate });
    return model;
  } catch (error) {
    if (!outdated.signal.aborted || options.signal.aborted) throw error;
    return await addAsChosen(source, options);
  } finally {
    unsubscribe();
  }
}

export function importSource(
  subject: string,
  sourceOf: (options: TaskOptions) => Source | Promise<Source>,
): void {
  void startImport(subject, async (options) => {
    const source = await sourceOf(options);
    try {
      const model = await addAsChosen(source, options);
      dropProposal(subject);
      return model;
    } catch (error) {
      if (!(error instanceof StagecoachError) || error.code !== 'manifest_needed') throw error;
      const proposal = { ...source, manifest: error.proposal };
      useImports.setState(({ proposals }) => ({
        proposals: new Map(proposals).set(subject, proposal),
      }));
      return undefined;
    }
  });
}

/** The proposal stays until it is accepted, so that a mistake in it can be corrected. */
export function confirmProposal(subject: string, manifest: unknown): void {
  const proposal = useImports.getState().proposals.get(subject);
  if (proposal) importSource(subject, () => ({ ...proposal, manifest }));
}

export function dropProposal(subject: string): void {
  useImports.setState(({ proposals }) => ({
    proposals: new Map([...proposals].filter(([key]) => key !== subject)),
  }));
}

/** Adds a Hugging Face id or URL, or a path on the host. */
export function addSource(source: string): void {
  importSource(source, () => ({ source }));
}

export function addSample(): void {
  void startImport(SAMPLE, (options) => call('add_sample', {}, options));
}
