import { StagecoachError } from '../../shared/errors.ts';
import { parseShard } from '../../shared/settings.ts';
import type { ModelSummary, StageStatus } from '../../shared/status.ts';
import { ignore } from '../../shared/waiting.ts';
import { encoderOf, isAdapter, pipelineOf } from '../models/manifest.ts';
import { checkName } from '../models/names.ts';
import { describePart } from '../models/part.ts';
import type { Entry } from '../models/store.ts';
import { summarize } from '../models/summary.ts';
import { contextOf } from '../placement/demand.ts';
import { describeTask, tasksOf } from '../tasks/tasks.ts';
import { baseOf, unloadAdapter } from './adapters.ts';
import type { Handlers, Services } from './services.ts';

export async function summaryOf(host: Services, entry: Entry): Promise<ModelSummary> {
  const { store, stages } = host;
  const manifest = await store.manifest(entry.id);
  const refusals = stages.findings.refusalsOf(entry.id);
  const summary = summarize(entry, manifest, {
    tasks: tasksOf(manifest),
    task: describeTask(manifest),
    refusals,
    base: baseOf(host, manifest),
  });
  const context = contextOf({ manifest }, host.settings.current) || undefined;
  const report = host.qdqReports.get(entry.id);
  const [copy] = report ? store.entriesOf(report.id) : [];
  const qdqReport = report && copy && { ...report, name: copy.name };
  return { ...summary, context, task_settings: entry.task_settings, qdq_report: qdqReport };
}

/** A model whose manifest can't be read is left out. It says what is wrong when it is used. */
export async function listModels(host: Services): Promise<ModelSummary[]> {
  const summaries = host.store.entries().map((entry) => summaryOf(host, entry).catch(ignore));
  return (await Promise.all(summaries)).filter((summary) => summary !== undefined);
}

/** Ends what runs for peers of a model, unless this host still shares it. */
export async function withdraw({ store, lending }: Services, id: string): Promise<void> {
  if (!store.sharedEntries().some((entry) => entry.id === id))
    await lending.lender.withdraw((lent) => store.withEncoder(id).includes(lent));
}

/**
 * Has the routes and loans of a model follow its sharing, under all its names. Answers that are
 * under way go on, unless they send a private model's hidden states to a peer.
 */
export async function applySharing(host: Services, id: string): Promise<void> {
  const { store, routes } = host;
  // A peer that only reads prompts is dismissed by the reload, and the answers go on without it.
  const needsPeer = ({ peer, role }: StageStatus): boolean => peer !== null && role !== 'prefill';
  const mayUsePeers = (name: string): boolean =>
    routes
      .status()
      .filter(({ model }) => model === name)
      .some(({ state, stages }) => state === 'loading' || stages.some(needsPeer));
  const names = store.entries().flatMap((entry) => (entry.id === id ? entry.name : []));
  await Promise.all([
    withdraw(host, id),
    store.isPrivate(id) && unloadAdapter(host, store.entry(id), 'made private'),
    ...names.map((name) =>
      store.isPrivate(id) && mayUsePeers(name) ? routes.unload(name) : routes.reload(name),
    ),
  ]);
  void host.loadKeptModels();
}

export const NO_PEER_RUNS =
  'No other PC would run it: a published pipeline may hold compiled code, which nobody can check.';

export const MODEL_HANDLERS: Handlers<'remove' | 'rename' | 'unload' | 'share' | 'pin'> = {
  async remove({ host }, { model, with_adapters: withAdapters }) {
    const { store } = host;
    const entry = store.entry(model);
    if (!withAdapters) store.checkUnadapted(entry, 'removed');
    const adapters = store.dependentsOf(entry);
    for (const { name } of [...adapters, entry]) store.delete(name);
    for (const { id, borrowed } of [...adapters, entry]) if (!borrowed) await withdraw(host, id);
    await host.routes.unload(entry.name);
    await host.sweep();
    const names = adapters.map(({ name }) => name);
    return { removed: entry.name, ...(names.length > 0 && { adapters: names }) };
  },

  async rename({ host }, { model, name }) {
    const { store, routes, settings } = host;
    const entry = store.entry(model);
    if (name === entry.name) return summaryOf(host, entry);
    checkName(name);
    if (store.entries().some((other) => other.name === name || other.id === name)) {
      const remedy = 'Choose another name, or rename or remove that model first.';
      throw new StagecoachError('invalid_request', `"${name}" is in use.`, remedy, 'name');
    }
    store.rename(entry.name, name);
    settings.rewrite('shard', (text) => {
      const shard = parseShard(text ?? '');
      return shard?.model === entry.name ? `${name}:${shard.first}-${shard.last}` : text;
    });
    await host.conversations.renameModel(entry.name, name);
    // A route goes by its model's name. Answers that are under way finish on the old one.
    const wasLoaded = routes.has(entry.name);
    await routes.reload(entry.name);
    await host.shard.dropIfOutdated();
    if (wasLoaded && !routes.has(entry.name)) host.loadInBackground(name).catch(ignore);
    void host.loadKeptModels();
    return summaryOf(host, { ...entry, name });
  },

  async unload({ host }, { model }) {
    const entry = host.store.entry(model);
    for (const one of [entry, ...host.store.adaptersOf(entry.id)])
      if (one.kept) host.store.put({ ...one, kept: false });
    await unloadAdapter(host, entry, 'unloaded');
    await host.routes.unload(entry.name);
    return { unloaded: entry.name };
  },

  async share({ host }, { model, private: isPrivate }) {
    const entry = host.store.entry(model);
    if (entry.borrowed && isPrivate) {
      const message = `"${entry.name}" is a peer's model, so it can't be private here.`;
      throw new StagecoachError('invalid_request', message, 'Add your own copy of it.', 'private');
    }
    if (!isPrivate && pipelineOf((await host.store.model(entry.name)).manifest)) {
      const message = `"${entry.name}" can't be shared. ${NO_PEER_RUNS}`;
      throw new StagecoachError(
        'invalid_request',
        message,
        'Add it on each PC that is to run it.',
        'private',
      );
    }
    if (entry.private !== isPrivate) {
      host.store.setPrivate(entry.id, isPrivate);
      await applySharing(host, entry.id);
    }
    return summaryOf(host, { ...entry, private: isPrivate });
  },

  async pin({ host }, { model, stage, ...pin }) {
    const entry = host.store.entry(model);
    const stored = await host.store.model(entry.name);
    const { manifest } = stored;
    if (isAdapter(manifest)) {
      const message = `"${entry.name}" is an adapter, and runs on its base's stages.`;
      throw new StagecoachError('wrong_model_kind', message, 'Pin those instead.', 'model');
    }
    const rules = 'stages' in manifest ? manifest.stages : undefined;
    const loaded = host.routes.status().find((route) => route.model === entry.name)?.stages ?? [];
    const names = new Set([
      ...(rules?.map(({ name }) => name) ?? [
        describePart(manifest, { start: 0, end: manifest.blocks.length }),
      ]),
      ...(encoderOf(stored) ? ['encoder'] : []),
      ...loaded.map(({ name }) => name),
      ...host.stages.findings.refusalsOf(entry.id).map((refusal) => refusal.stage),
      ...Object.keys(entry.pins ?? {}),
    ]);
    // A range of layers is named with a dash that few keyboards have.
    const name =
      [...names].find((known) => [stage, stage.replaceAll('-', '–')].includes(known)) ??
      (stage === '' && names.size === 1 ? [...names][0] : undefined);
    if (name === undefined) {
      const remedy = `Its stages are: ${[...names].map((known) => `"${known}"`).join(', ')}.`;
      throw new StagecoachError(
        'invalid_request',
        `"${entry.name}" has no stage "${stage}".`,
        remedy,
        'stage',
      );
    }
    const allowed = rules?.find((rule) => rule.name === name)?.devices;
    if (pin.device && allowed && !allowed.includes(pin.device)) {
      const message = `The manifest of "${entry.name}" does not allow the ${pin.device} for "${name}".`;
      throw new StagecoachError(
        'no_runnable_device',
        message,
        `Use one of: ${allowed.join(', ')}.`,
        'device',
      );
    }
    const others = Object.entries(entry.pins ?? {}).filter(([pinned]) => pinned !== name);
    const isEmpty = pin.device === undefined && pin.min_fraction_on_target === undefined;
    const pins = Object.fromEntries(isEmpty ? others : [...others, [name, pin]]);
    // Looked up again, since it may have been renamed or made private meanwhile.
    const pinned = { ...host.store.entry(entry.name), pins };
    host.store.put(pinned);
    await host.routes.reload(entry.name);
    void host.loadKeptModels();
    return summaryOf(host, pinned);
  },
};
