import { setTimeout as sleep } from 'node:timers/promises';
import {
  COMMANDS,
  type Bridge,
  type BridgeEvent,
  type Command,
  type Parameters,
  type Result,
} from '../../shared/bridge.ts';
import { parseOrThrow, StagecoachError } from '../../shared/errors.ts';
import type { Progress } from '../../shared/status.ts';
import { ignore } from '../../shared/waiting.ts';
import { readSettings } from '../home/settings-file.ts';
import type { Host } from '../host.ts';
import { packagePath } from '../programs/installation.ts';
import { addModel } from './add.ts';
import { catalogueOf } from './catalogue.ts';
import { chat } from './chat.ts';
import { CONVERSATION_HANDLERS } from './conversations.ts';
import { installOffer } from './devices.ts';
import { runDoctor } from './doctor.ts';
import { previewLimit, releaseReservation } from './memory.ts';
import {
  listModels,
  loadModel,
  pinStage,
  removeModel,
  renameModel,
  shareModel,
  unloadModel,
} from './models.ts';
import { NETWORK_HANDLERS } from './network.ts';
import { runModel } from './run.ts';
import { setSetting } from './settings.ts';
import { statusOf } from './status.ts';

const WATCH_INTERVAL_MS = 400;

/** What a command works with, besides its parameters. */
export interface Call {
  readonly host: Host;
  readonly signal: AbortSignal;
  readonly emit: (event: BridgeEvent) => void;
  readonly onProgress: (progress: Progress) => void;
}

export type Handlers = {
  [Name in Command]: (
    call: Call,
    parameters: Parameters<Name>,
  ) => Result<Name> | Promise<Result<Name>>;
};

const HANDLERS: Handlers = {
  ...CONVERSATION_HANDLERS,
  ...NETWORK_HANDLERS,
  pause: ({ host }, { minutes }) => host.lending.pause(minutes),
  status: ({ host }) => statusOf(host),
  watch,
  notices_take: ({ host }) => host.home.notices.takeUnprinted(),
  notice_dismiss({ host }, { id }) {
    host.home.notices.dismiss(id);
    return null;
  },
  models: ({ host }) => listModels(host),
  catalogue: ({ host }) => catalogueOf(host),
  add: addModel,
  add_sample: (call) => addModel(call, { source: packagePath('resources', 'sample') }),
  remove: removeModel,
  rename: renameModel,
  load: loadModel,
  unload: unloadModel,
  share: shareModel,
  pin: pinStage,
  devices: ({ host }, options) => host.hardware.list(options),
  provider_install: installOffer,
  doctor: runDoctor,
  limit_preview: previewLimit,
  release: releaseReservation,
  run: runModel,
  chat,
  async embed({ host, signal }, { prompt_name: promptName, ...request }) {
    const { vectors, truncated, maxTokens } = await host.embedder.embed(
      { ...request, promptName },
      signal,
    );
    return { embeddings: vectors.map((vector) => [...vector]), truncated, max_tokens: maxTokens };
  },
  config_get: ({ host }) => readSettings(host.home),
  config_set: setSetting,
};

/** The bridge as the host itself answers it. Parameters are checked here, whoever sent them. */
export function bridgeTo(host: Host): Bridge {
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
      return HANDLERS[command]({ host, signal, emit: onEvent, onProgress }, checked);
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
