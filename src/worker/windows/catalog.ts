// The Windows ML catalog, through the C API of WinMLEpCatalog.h and WinMLAsync.h.
import fs from 'node:fs';
import path from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import koffi from 'koffi';
import type { ProviderOffer } from '../../shared/devices.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { callAsync, type NativeFunction } from '../../shared/native.ts';
import { ignore, onAbort, unlessAborted } from '../../shared/waiting.ts';
import { stringAt, type Pointer } from '../runtime/library.ts';
import { MICROSOFT, packageFolders } from './packages.ts';
import { bindIfPresent, failed } from './system-library.ts';

const FILE = 'Microsoft.Windows.AI.MachineLearning.dll';
/** The Windows App Runtimes that hold it. Windows' own apps bring them to most PCs. */
const FAMILIES = ['Microsoft.WindowsAppRuntime.2', 'Microsoft.WindowsAppRuntime.1.8'];

/** A provider's states. The state 1 means installed, but not yet available to this process. */
const READY = 0;
const NOT_PRESENT = 2;

/** E_PENDING: the status of an operation that has not ended. */
const PENDING = 0x8000000a | 0;
const POLL_MS = 20;

const PROTOTYPES = {
  create: 'int WinMLEpCatalogCreate(void *)',
  enumerate: 'int WinMLEpCatalogEnumProviders(void *, void *, void *)',
  readyState: 'int WinMLEpGetReadyState(void *, void *)',
  pathSize: 'int WinMLEpGetLibraryPathSize(void *, void *)',
  path: 'int WinMLEpGetLibraryPath(void *, size_t, void *, void *)',
  ensureReady: 'int WinMLEpEnsureReadyAsync(void *, void *)',
  status: 'int WinMLAsyncGetStatus(void *, int)',
  cancel: 'int WinMLAsyncCancel(void *)',
  close: 'void WinMLAsyncClose(void *)',
};
type Api = Record<keyof typeof PROTOTYPES, NativeFunction>;

const ON_PROVIDER = koffi.pointer(koffi.proto('int', ['void *', 'void *', 'void *']));
const ON_PROGRESS = koffi.pointer(koffi.proto('void', ['void *', 'double']));

interface Provider {
  readonly api: Api;
  readonly handle: Pointer;
  readonly name: string;
  readonly version: string | null;
  readonly state: number;
}

/**
 * The providers that Windows has or can get for this PC. Empty where there is no catalog. Windows may
 * withhold a library's path until this process has made the provider ready.
 */
export function listCatalog(
  libraryPath?: string,
): (ProviderOffer & { library_path: string | null })[] {
  return providersIn(libraryPath).map((provider) => ({
    name: provider.name,
    version: provider.version,
    installed: provider.state !== NOT_PRESENT,
    library_path: provider.state === NOT_PRESENT ? null : libraryOf(provider),
  }));
}

/** Downloads a provider if it is missing, and makes it loadable here. Resolves with its library. */
export async function ensureReady(
  name: string,
  onProgress: (fraction: number) => void,
  signal?: AbortSignal,
  libraryPath?: string,
): Promise<string> {
  return makeReady(providerNamed(name, libraryPath), onProgress, signal);
}

/** The same for a provider that is installed. Any other is refused, so nothing is downloaded. */
export async function readyInstalled(name: string, libraryPath?: string): Promise<string> {
  const provider = providerNamed(name, libraryPath);
  if (provider.state !== NOT_PRESENT) return makeReady(provider, ignore);
  throw new StagecoachError('no_runnable_device', `${name} is not installed.`, 'Install it first.');
}

async function makeReady(
  provider: Provider,
  onProgress: (fraction: number) => void,
  signal?: AbortSignal,
): Promise<string> {
  signal?.throwIfAborted();
  // Windows may take its time to cancel, and the caller need not wait for that.
  const result =
    provider.state === READY
      ? 0
      : await unlessAborted(acquire(provider, onProgress, signal), signal);
  const library = failed(result) ? null : libraryOf(provider);
  if (library !== null) return library;
  const reason = failed(result) ? `error ${hex(result)}` : 'it named no library';
  throw new StagecoachError(
    provider.state === NOT_PRESENT ? 'download_failed' : 'runtime_error',
    `Windows could not make ${provider.name} ready: ${reason}.`,
    "Check that Windows Update is online, not paused and not waiting for a restart, and update the device's driver.",
  );
}

/** No call here may block this thread: the library's own thread waits for it to report progress. */
async function acquire(
  { api, handle }: Provider,
  onProgress: (fraction: number) => void,
  signal?: AbortSignal,
): Promise<unknown> {
  const progress = koffi.register((_block: Pointer, percent: number) => {
    if (!signal?.aborted) onProgress(Math.min(Math.max(percent / 100, 0), 1));
  }, ON_PROGRESS);
  // A WinMLAsyncBlock: context, completion callback, progress callback. Its address is its identity.
  const block = koffi.alloc('void *', 3) as Pointer;
  koffi.encode(block, 'void *', [null, null, progress], 3);
  try {
    const started = await callAsync(api.ensureReady, handle, block);
    if (failed(started)) return started;
    let cancelling: Promise<unknown> | undefined;
    const stopListening = onAbort(signal, () => void (cancelling = callAsync(api.cancel, block)));
    const result = await outcomeOf(api, block).finally(stopListening);
    await cancelling;
    return result;
  } finally {
    await callAsync(api.close, block);
    koffi.unregister(progress);
    koffi.free(block);
  }
}

/** By polling: a call that waited would hold the worker's one native thread, which a cancel needs. */
async function outcomeOf(api: Api, block: Pointer): Promise<unknown> {
  for (;;) {
    const status = await callAsync(api.status, block, 0);
    if (status !== PENDING) return status;
    await sleep(POLL_MS);
  }
}

function libraryOf({ api, handle }: Provider): string | null {
  const size = new BigUint64Array(1);
  if (failed(api.pathSize(handle, size))) return null;
  const text = Buffer.alloc(Number(size[0]) + 1);
  if (failed(api.path(handle, text.length, text, null))) return null;
  return text[0] === 0 ? null : text.toString('utf8', 0, text.indexOf(0));
}

function providerNamed(name: string, libraryPath?: string): Provider {
  const providers = providersIn(libraryPath);
  const provider = providers.find((candidate) => candidate.name === name);
  if (provider) return provider;
  throw new StagecoachError(
    'not_found',
    `Windows offers no provider "${name}" for this PC.`,
    providers.length > 0
      ? `Use one of: ${providers.map((candidate) => candidate.name).join(', ')}.`
      : "It needs Windows 11 24H2 and the device's driver.",
  );
}

function providersIn(libraryPath?: string): Provider[] {
  const catalog = openCatalog(libraryPath);
  if (!catalog) return [];
  const { api } = catalog;
  const providers: Provider[] = [];
  const collect = koffi.register((handle: Pointer, info: Pointer | null) => {
    if (!info) return 1;
    // Only these two fields have kept their places through the header's versions.
    const [name = '', version = ''] = [0, 8].map((offset) =>
      stringAt((koffi.decode(info, offset, 'void *') as Pointer | null) ?? 0n),
    );
    const state = Int32Array.of(NOT_PRESENT);
    api.readyState(handle, state);
    providers.push({ api, handle, name, version: version || null, state: state[0] ?? NOT_PRESENT });
    return 1;
  }, ON_PROVIDER);
  try {
    check(api.enumerate(catalog.handle, collect, null));
  } finally {
    koffi.unregister(collect);
  }
  return providers;
}

/** A catalog owns its providers, which a worker uses until it ends, so none is ever released. */
const catalogs = new Map<string, { api: Api; handle: Pointer }>();

/** A library that the owner has named comes before the one that was fetched, and that before the PC's own. */
function openCatalog(fetched?: string): { api: Api; handle: Pointer } | undefined {
  const libraryPath = process.env.STAGECOACH_WINDOWS_ML ?? fetched;
  for (const file of libraryPath === undefined ? usualPlaces() : [libraryPath]) {
    if (catalogs.has(file)) return catalogs.get(file);
    // The first releases of the library lack the C API.
    const api = bindIfPresent(fs.existsSync(file) ? file : null, PROTOTYPES);
    if (!api) continue;
    const handle = new BigUint64Array(1);
    check(api.create(handle));
    return catalogs.set(file, { api, handle: handle[0] ?? 0n }).get(file);
  }
  return undefined;
}

/** Microsoft doesn't promise that these copies work for other apps, but they spare a download. */
function usualPlaces(): string[] {
  const folders = FAMILIES.flatMap((family) => packageFolders(`${family}_${MICROSOFT}`));
  return [path.dirname(process.execPath), ...folders].map((folder) => path.join(folder, FILE));
}

function check(result: unknown): void {
  if (!failed(result)) return;
  throw new StagecoachError(
    'runtime_error',
    `The Windows ML catalog could not be read: error ${hex(result)}.`,
    "Update Windows, or name the vendor's provider library in the settings.",
  );
}

function hex(result: unknown): string {
  return `0x${((result as number) >>> 0).toString(16).toUpperCase()}`;
}
