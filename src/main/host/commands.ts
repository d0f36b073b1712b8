import { setTimeout as sleep } from 'node:timers/promises';
import { COMMANDS, type Bridge, type Command, type Result } from '../../shared/bridge.ts';
import { storeEnvironmentSchema } from '../../shared/discover.ts';
import { parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import { settingsSchema } from '../../shared/settings.ts';
import { jobIdOf, type Progress, type Status } from '../../shared/status.ts';
import { ignore } from '../../shared/waiting.ts';
import { readSettings } from '../home/settings-file.ts';
import { packagePath, VERSION } from '../programs/installation.ts';
import { hubAccess, logIn, logOut } from '../models/hub-token.ts';
import { Upload } from '../models/sources/upload.ts';
import { CHAT } from '../tasks/chat.ts';
import { COMPLETION } from '../tasks/completion.ts';
import { embed, EMBEDDING } from '../tasks/embedding.ts';
import { addModel } from './add.ts';
import { BATCH_HANDLERS } from './batches.ts';
import { catalogueOf } from './catalogue.ts';
import { runDoctor } from './doctor.ts';
import { generate } from './generate.ts';
import { MEMORY_HANDLERS, memoryStatus } from './memory.ts';
import { listModels, MODEL_HANDLERS } from './models.ts';
import { NETWORK_HANDLERS } from './network.ts';
import { PROVIDER_HANDLERS } from './providers.ts';
import { quantizeModel } from './quantize/command.ts';
import { runModel } from './run.ts';
import type { Call, Handlers, Services } from './services.ts';
import { pendingSettings, setSetting } from './settings.ts';
import { previewPicture, runTask, setTask } from './task.ts';

const shownSettings = settingsSchema.omit({ api_key: true });

const WATCH_INTERVAL_MS = 400;

const HANDLERS: Handlers<Command> = {
  ...MODEL_HANDLERS,
  ...MEMORY_HANDLERS,
  ...NETWORK_HANDLERS,
  ...BATCH_HANDLERS,
  ...PROVIDER_HANDLERS,
  pause: ({ host }, { minutes }) => host.lending.pause(minutes),
  status: ({ host }) => statusOf(host),
  watch,
  notices_take: ({ host }) => host.home.notices.takeUnprinted(),
  notice_dismiss: ({ host }, { id }) => host.home.notices.dismiss(id),
  models: ({ host }) => listModels(host),
  catalogue: catalogueOf,
  discover: ({ host, signal }, { environment = storeEnvironmentSchema.parse(process.env) }) =>
    host.otherStores.discover(environment, signal),
  hub: ({ host }) => hubAccess(host.home),
  hub_login: ({ host, signal }, { token }) => logIn(host.home, token, signal),
  hub_logout: ({ host }) => logOut(host.home),
  add: addModel,
  add_sample: (call) => addModel(call, { source: packagePath('resources', 'sample') }),
  async upload_discard({ host }, { source }) {
    await Upload.namedBy(host.home, source)?.delete();
    return null;
  },
  load: (call, parameters) => call.host.load(parameters, call),
  devices: ({ host }, options) => host.hardware.list(options),
  doctor: runDoctor,
  doctor_report: ({ host }) => host.doctorReport,
  job_start({ host }, job) {
    const { command, ...parameters } = job;
    host.jobs.start(jobIdOf(job), (signal, onProgress) =>
      bridgeTo(host)(command, parameters, {
        signal,
        onEvent: (event) => event.type === 'progress' && onProgress(event.progress),
      }),
    );
  },
  job_cancel: ({ host }, { id }) => host.jobs.cancel(id),
  run: runModel,
  task: runTask,
  set_task: setTask,
  quantize: quantizeModel,
  picture_preview: previewPicture,
  chat: ({ host, signal, emit }, body) => generate(host.generator, CHAT, body, signal, emit),
  complete: ({ host, signal, emit }, body) =>
    generate(host.generator, COMPLETION, body, signal, emit),
  async embed({ host, signal }, { model, inputs, prompt_name: promptName }) {
    const { vectors, truncated, maxTokens } = await host.tasks.withModel(
      EMBEDDING,
      model,
      { signal },
      (job) => embed(job, { inputs, promptName }),
    );
    return { embeddings: vectors.map((vector) => [...vector]), truncated, max_tokens: maxTokens };
  },
  config_get: ({ host }) => readSettings(host.home),
  config_set: setSetting,
  conversations: ({ host }) => host.conversations.store.list(),
  conversation_open: ({ host }, { id }) => host.conversations.open(id),
  conversation_view: ({ host }, parameters) => host.conversations.view(parameters),
  conversation_ask: ({ host }, parameters) => ({ id: host.conversations.ask(parameters) }),
  conversation_picture: async ({ host }, { id, hash }) => ({
    bytes: await host.conversations.pictures.read(id, hash),
  }),
  conversation_ask_again: ({ host }, parameters) => host.conversations.askAgain(parameters),
  conversation_stop: ({ host }, { id }) => host.conversations.stop(id),
  conversation_show: ({ host }, parameters) => host.conversations.show(parameters),
  conversation_change: ({ host }, parameters) => host.conversations.change(parameters),
  conversation_delete: ({ host }, { id }) => host.conversations.delete(id),
  conversation_efforts: ({ host, signal }, { model }) => host.generator.reasoningOf(model, signal),
};

/** The bridge as the host itself answers it. Parameters are checked here, whoever sent them. */
export function bridgeTo(host: Services): Bridge {
  return (command, parameters, { signal: callerSignal, onEvent = ignore } = {}) =>
    host.track(callerSignal, async (signal) => {
      if (!Object.hasOwn(COMMANDS, command)) {
        throw new StagecoachError(
          'not_found',
          `There is no command "${command}".`,
          'Update the running Stagecoach.',
        );
      }
      const failure = {
        code: 'invalid_request',
        subject: `The command "${command}"`,
        remedy: 'Correct that value.',
      } as const;
      const checked = parseOrThrow(COMMANDS[command], parameters, failure) as typeof parameters;
      const onProgress = (progress: Progress): void => onEvent({ type: 'progress', progress });
      const result: unknown = HANDLERS[command](
        { host, signal, emit: onEvent, onProgress },
        checked,
      );
      return ((await result) ?? null) as Result<typeof command>;
    });
}

async function watch({ host, signal, emit }: Call): Promise<null> {
  let last = '';
  while (!signal.aborted) {
    const status = await statusOf(host);
    const text = JSON.stringify(status);
    if (text !== last) emit({ type: 'status', status });
    last = text;
    await sleep(WATCH_INTERVAL_MS, undefined, { signal }).catch(ignore);
  }
  return null;
}

async function statusOf(host: Services): Promise<Status> {
  const { stages, network } = host;
  const [models] = await Promise.all([
    listModels(host),
    ...stages.list().map((stage) => stage.refresh()),
  ]);
  const { lends, reason } = host.lending.verdict();
  return {
    id: network.id,
    name: host.name,
    version: VERSION,
    url: host.url,
    contributing: lends,
    contributing_reason: reason,
    lending: host.lending.status(),
    tokens_per_s: host.generator.tokens.perSecond,
    memory: memoryStatus(host),
    hardware: host.hardware.known ?? null,
    stages: stages
      .list()
      .map((stage) => stage.status())
      .sort(
        (a, b) => a.model.localeCompare(b.model) || (a.layers?.[0] ?? 1e9) - (b.layers?.[0] ?? 1e9),
      ),
    peers: network.peers(),
    network: network.status(),
    models,
    routes: host.routes.status(),
    compiles: stages.compiles.status(),
    jobs: host.jobs.status(),
    batches: host.batches.summaries(),
    chats: host.conversations.status(),
    notices: host.home.notices.list(),
    settings: shownSettings.parse(host.settings.current),
    needs_key: host.settings.current.api_key !== null,
    pending_settings: pendingSettings(host),
  };
}
