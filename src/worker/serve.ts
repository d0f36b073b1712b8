import { once } from 'node:events';
import net from 'node:net';
import { messageOf, StagecoachError } from '../shared/errors.ts';
import { raiseHeapLimit } from '../shared/heap-limit.ts';
import { FrameStream } from '../shared/protocol/frame-stream.ts';
import type { Frame } from '../shared/protocol/frame.ts';
import {
  addAdapterSchema,
  devicesRequestSchema,
  dropAdapterSchema,
  GRAPH_TENSOR,
  installRequestSchema,
  loadRequestSchema,
  parseBody,
  providersRequestSchema,
  UPDATES_TENSOR,
} from '../shared/protocol/messages.ts';
import { Responder, type Reply } from '../shared/protocol/responder.ts';
import { answerCall, unknownOp } from '../shared/protocol/stage-calls.ts';
import { findTensor } from '../shared/tensor.ts';
import { onAbort } from '../shared/waiting.ts';
import { loadStage, peakRssBytes, secondsSince, type LoadedStage } from './loaded-stage.ts';
import { Providers, vendorProviders } from './providers.ts';
import { Runtime } from './runtime/library.ts';
import type { SessionSettings } from './runtime/open-session.ts';
import { answerStateCall } from './shared-state.ts';
import { ensureReady } from './windows/catalog.ts';
import { deviceMemoryBytes } from './windows/device-memory.ts';

interface HostAddress {
  readonly host: string;
  readonly port: number;
  readonly token: string;
  /** Proves to our own host that we are its child: other users can read the token. */
  readonly secret?: string;
}

const CONNECT_TIMEOUT_MS = 60_000;
const READ_BYTES = 256 * 1024;

/** Makes this process a stage worker. It exits when the host says so, or is gone. */
export async function serveStage({ host, port, token, secret }: HostAddress): Promise<void> {
  const runtime = new Runtime();
  const frames = new FrameStream(await dial(host, port));
  const worker = new Worker(runtime);
  new Responder(frames, (request, signal) => worker.answer(request, signal));
  onAbort(frames.ended, () => worker.exit(frames.ended.reason as StagecoachError));
  const body = {
    token,
    secret,
    protocol_versions: [1, 2],
    executable: process.execPath,
    platform: process.platform,
    pid: process.pid,
    onnxruntime: runtime.version,
    available_providers: runtime.availableProviders(),
    rss_bytes: process.memoryUsage.rss(),
  };
  await frames.send({ version: 1, op: 'hello', body, tensors: [] });
}

async function dial(host: string, port: number): Promise<net.Socket> {
  // The frames' decoder copies what it is given at once, so one buffer serves every read.
  const buffer = Buffer.allocUnsafe(READ_BYTES);
  const callback = (length: number): boolean => socket.emit('data', buffer.subarray(0, length));
  const socket: net.Socket = net.connect({
    host,
    port,
    noDelay: true,
    onread: { buffer, callback },
  });
  try {
    await once(socket, 'connect', { signal: AbortSignal.timeout(CONNECT_TIMEOUT_MS) });
    return socket;
  } catch (error) {
    socket.destroy();
    throw new StagecoachError(
      'host_unreachable',
      `No host answers at ${host}:${port}: ${messageOf(error)}.`,
      'A host starts its workers itself, with its own --host, --port and --token.',
    );
  }
}

class Worker {
  private stage: LoadedStage | undefined;
  private runs = 0;
  private totalRunSeconds = 0;
  private wasAddressed = false;
  private isComputing = false;
  private usesAccelerator = false;
  private progress: number | undefined;

  private readonly providers: Providers;

  constructor(private readonly runtime: Runtime) {
    this.providers = new Providers(runtime);
  }

  async answer(request: Frame, signal: AbortSignal): Promise<Reply> {
    this.wasAddressed = true;
    switch (request.op) {
      case 'load':
        return this.compute(() => this.load(request));
      case 'run':
        return this.compute(() => this.run(request, signal));
      case 'devices':
        return this.compute(() => this.devices(request));
      case 'providers': {
        const { source, library } = parseBody(providersRequestSchema, request);
        return { body: await vendorProviders(source, library) };
      }
      case 'install':
        return this.compute(() => this.install(request, signal));
      case 'claim':
      case 'release':
        return answerCall(this.loadedStage(), request, signal);
      case 'read_state':
      case 'write_state':
        // State is garbage as soon as it has passed, and more of it will come.
        raiseHeapLimit();
        return this.compute(() => answerStateCall(this.loadedStage(), request, signal));
      case 'add_adapter': {
        const { adapter, updates } = parseBody(addAdapterSchema, request);
        const { data } = findTensor(request.tensors, UPDATES_TENSOR);
        this.loadedStage().adapters.add(adapter, updates, data);
        return {};
      }
      case 'drop_adapter':
        this.loadedStage().adapters.drop(parseBody(dropAdapterSchema, request).adapter);
        return {};
      case 'stats':
        return { body: this.stats() };
      case 'close':
        return { afterSending: () => process.exit(0) };
      default:
        throw unknownOp(request);
    }
  }

  exit(reason: StagecoachError): void {
    // An orderly exit waits for the runtime's thread, and a run may never end.
    if (this.isComputing) process.kill(process.pid, 'SIGKILL');
    if (reason.code === 'bad_frame') console.error(reason.describe());
    else if (this.wasAddressed) process.exit(0);
    else
      console.error('The host closed the connection after hello. Check that --token is its own.');
    process.exit(1);
  }

  private async compute(work: () => Promise<Reply>): Promise<Reply> {
    this.isComputing = true;
    try {
      return await work();
    } finally {
      this.isComputing = false;
    }
  }

  private async devices(request: Frame): Promise<Reply> {
    const { plugin } = parseBody(devicesRequestSchema, request);
    const devices = plugin ? await this.providers.devicesOf(plugin) : this.providers.builtIn;
    const infos = devices.map(({ info }) => info);
    return { body: { onnxruntime: this.runtime.version, devices: infos } };
  }

  private async install(request: Frame, signal: AbortSignal): Promise<Reply> {
    const { name, library } = parseBody(installRequestSchema, request);
    await ensureReady(name, (fraction) => (this.progress = fraction), signal, library);
    return {};
  }

  private async load(frame: Frame): Promise<Reply> {
    const request = parseBody(loadRequestSchema, frame);
    if (request.decoder?.fixed) this.runtime.shareThreads(request.intra_op_num_threads ?? 0);
    const device = await this.providers.chosenBy(request);
    if (request.keeps_state) {
      const { data: graph } = findTensor(frame.tensors, GRAPH_TENSOR);
      return this.replaceGraph({ request, device }, graph);
    }
    this.usesAccelerator = device.info.type !== 'cpu';
    const onProgress = (fraction: number): void => void (this.progress = fraction);
    const stage = await loadStage(this.runtime, { request, device }, frame.tensors, onProgress);
    this.stage?.dispose();
    this.stage = stage;
    return { body: stage.report };
  }

  private async replaceGraph(settings: SessionSettings, graph: Uint8Array): Promise<Reply> {
    const stage = this.loadedStage();
    if (this.usesAccelerator || settings.device.info.ep !== 'cpu') {
      const message =
        "Only a graph on the CPU can be replaced: a device's state goes with its graph.";
      throw new StagecoachError('invalid_request', message, 'Load it without "keeps_state".');
    }
    await stage.replaceGraph(settings, graph).catch((error: unknown) => {
      stage.dispose();
      this.stage = undefined;
      throw error;
    });
    return { body: stage.report };
  }

  private async run(request: Frame, signal: AbortSignal): Promise<Reply> {
    const startMs = performance.now();
    const reply = await answerCall(this.loadedStage(), request, signal);
    const seconds = secondsSince(startMs);
    this.runs += 1;
    this.totalRunSeconds += seconds;
    return { ...reply, body: { ...reply.body, run_s: seconds, runs: this.runs } };
  }

  private loadedStage(): LoadedStage {
    if (this.stage) return this.stage;
    throw new StagecoachError('invalid_request', 'No graph is loaded.', 'Send "load" first.');
  }

  private stats(): Record<string, unknown> {
    const rssBytes = process.memoryUsage.rss();
    return {
      runs: this.runs,
      total_run_s: this.totalRunSeconds,
      rss_bytes: rssBytes,
      peak_rss_bytes: Math.max(peakRssBytes(), rssBytes),
      device_memory_bytes: this.usesAccelerator ? deviceMemoryBytes() : null,
      progress: this.progress,
      report: this.stage?.report ?? {},
    };
  }
}
