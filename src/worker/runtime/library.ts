import { createRequire } from 'node:module';
import path from 'node:path';
import koffi from 'koffi';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { callAsync, type NativeFunction } from '../../shared/native.ts';
import { MIB } from '../../shared/sizes.ts';
import { API_VERSION, FUNCTIONS } from './table.ts';

export type Pointer = bigint;
type FunctionName = keyof typeof FUNCTIONS;

const LOG_ERRORS_ONLY = 3;
const LOG_NAME = 'stagecoach';
const IS_WINDOWS = process.platform === 'win32';

/** ONNX Runtime's C API, in the library that `onnxruntime-node` ships. One for each process. */
export class Runtime {
  readonly version: string;
  /** The table of the C API, which our own operators call too. */
  readonly api: Pointer;
  readonly cpuMemory: Pointer;
  /** Whether its environment has threads that sessions can share. */
  hasSharedThreads = false;
  private madeEnvironment: Pointer | undefined;
  private readonly allocator: Pointer;
  private readonly library: ReturnType<typeof koffi.load>;
  private readonly functions: Record<FunctionName, NativeFunction>;

  constructor() {
    // The library reads this as it loads; its telemetry is on by default on every platform.
    process.env.ORT_DISABLE_TELEMETRY = '1';
    // Graph optimisers recurse deeper than koffi's 128 KiB for asynchronous calls allows.
    koffi.config({ async_stack_size: 8 * MIB, resident_async_pools: 1 });
    this.library = loadLibrary();
    const base = this.exported('void *OrtGetApiBase()')() as Pointer;
    this.api = functionAt(base, 0, 'void *', ['uint32_t'])(API_VERSION) as Pointer;
    this.version = functionAt(base, 1, 'str', [])() as string;
    this.functions = Object.fromEntries(
      Object.entries(FUNCTIONS).map(([name, [index, result, ...parameters]]) => [
        name,
        functionAt(this.api, index, result, parameters),
      ]),
    ) as Record<FunctionName, NativeFunction>;
    this.allocator = this.get('GetAllocatorWithDefaultOptions');
    this.cpuMemory = this.get('CreateCpuMemoryInfo', 0, 0);
  }

  get environment(): Pointer {
    return this.madeEnvironment ?? this.adopt(this.get('CreateEnv', LOG_ERRORS_ONLY, LOG_NAME));
  }

  /**
   * Makes the environment with threads of its own, so that dozens of sessions don't start a set each.
   * With 0, there is one for each core. Once the environment is in use, this does nothing.
   */
  shareThreads(count: number): void {
    if (this.madeEnvironment !== undefined) return;
    const options = this.get('CreateThreadingOptions');
    try {
      this.call('SetGlobalIntraOpNumThreads', options, count);
      this.call('SetGlobalInterOpNumThreads', options, 1);
      // They would spin all the time that the device computes.
      this.call('SetGlobalSpinControl', options, 0);
      this.adopt(this.get('CreateEnvWithGlobalThreadPools', LOG_ERRORS_ONLY, LOG_NAME, options));
      this.hasSharedThreads = true;
    } finally {
      this.call('ReleaseThreadingOptions', options);
    }
  }

  /** A function that the library exports by name, outside the table. */
  exported(prototype: string): NativeFunction {
    return this.library.func(prototype);
  }

  /** Calls a function that returns a status or nothing, and throws if the status is a failure. */
  call(name: FunctionName, ...parameters: unknown[]): void {
    this.check(this.functions[name](...parameters));
  }

  /** Calls a function that can't fail, and returns its result. */
  read(name: FunctionName, ...parameters: unknown[]): unknown {
    return this.functions[name](...parameters);
  }

  /** As `call`, on another thread, so that the worker goes on hearing its host. */
  async callAsync(name: FunctionName, ...parameters: unknown[]): Promise<void> {
    this.check(await callAsync(this.functions[name], ...parameters));
  }

  /** Calls a function whose last parameter receives a pointer, a size or an enum. */
  get(name: FunctionName, ...parameters: unknown[]): bigint {
    const out = new BigUint64Array(1);
    this.call(name, ...parameters, out);
    return out[0] ?? 0n;
  }

  /** Calls a function whose last two parameters receive an array of pointers and its length. */
  getList(name: FunctionName, ...parameters: unknown[]): { array: Pointer; items: Pointer[] } {
    const out = new BigUint64Array(1);
    const length = Number(this.get(name, ...parameters, out));
    const array = out[0] ?? 0n;
    return { array, items: Array.from({ length }, (_, index) => pointerAt(array, index)) };
  }

  /** Calls a function that takes an allocator and gives a string, which is ours to free. */
  getAllocatedString(name: FunctionName, ...parameters: unknown[]): string {
    const pointer = this.get(name, ...parameters, this.allocator);
    const text = stringAt(pointer);
    this.call('AllocatorFree', this.allocator, pointer);
    return text;
  }

  availableProviders(): string[] {
    const { array, items } = this.getList('GetAvailableProviders');
    const names = items.map(stringAt);
    this.call('ReleaseAvailableProviders', array, items.length);
    return names;
  }

  check(status: unknown): void {
    if (!status) return;
    const message = this.functions.GetErrorMessage(status) as string;
    this.functions.ReleaseStatus(status);
    throw new StagecoachError(
      'runtime_error',
      `ONNX Runtime failed: ${message.trim()}`,
      'Check the model and its inputs against that message.',
    );
  }

  private adopt(environment: Pointer): Pointer {
    this.call('DisableTelemetryEvents', environment);
    return (this.madeEnvironment = environment);
  }
}

export function stringAt(pointer: Pointer): string {
  return pointer === 0n ? '' : koffi.decode.string(pointer);
}

export function pointerAt(array: Pointer, index: number): Pointer {
  return koffi.decode(array, index * 8, 'void *') as Pointer;
}

/** Binds one function of a C table of function pointers. */
export function functionAt(
  table: Pointer,
  index: number,
  result: string,
  parameters: string[],
): NativeFunction {
  const pathType = IS_WINDOWS ? 'str16' : 'str';
  const types = parameters.map((type) => (type === 'path' ? pathType : type));
  return koffi.decode(pointerAt(table, index), koffi.proto(result, types)) as NativeFunction;
}

function loadLibrary(): ReturnType<typeof koffi.load> {
  const manifest = createRequire(import.meta.url).resolve('onnxruntime-node/package.json');
  const folder = path.join(manifest, '../bin/napi-v6', process.platform, process.arch);
  const unixName = process.platform === 'darwin' ? 'libonnxruntime.1.dylib' : 'libonnxruntime.so.1';
  try {
    // By absolute path, DirectML first: System32 holds older copies of both.
    if (IS_WINDOWS) pinned.push(koffi.load(path.join(folder, 'DirectML.dll')));
    return koffi.load(path.join(folder, IS_WINDOWS ? 'onnxruntime.dll' : unixName));
  } catch (error) {
    throw new StagecoachError(
      'runtime_error',
      `ONNX Runtime could not be loaded from ${folder}: ${messageOf(error)}.`,
      IS_WINDOWS ? "Install Microsoft's Visual C++ runtime." : 'Install Stagecoach again.',
    );
  }
}

/** koffi unloads a library once nothing refers to it. */
const pinned: unknown[] = [];
