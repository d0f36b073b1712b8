import type { Pipeline } from '../shared/decoder/pipeline.ts';
import { deviceOf } from '../shared/devices.ts';
import { StagecoachError } from '../shared/errors.ts';
import { at, sum } from '../shared/lists.ts';
import { CPU_PROVIDER } from '../shared/protocol/providers.ts';
import type { BoundWeights } from './bound-weights.ts';
import type { BoundGraph } from './fixed-graphs.ts';
import { openGraph, openGraphs, type OpenGraph } from './open-graph.ts';
import { joinPlacements, type Placement } from './placement.ts';
import type { Place } from './runtime/allocator.ts';
import { DeviceCopies } from './runtime/device-copies.ts';
import type { Runtime } from './runtime/library.ts';
import type { SessionSettings } from './runtime/open-session.ts';
import type { Session } from './runtime/session.ts';
import { KvMemory } from './state/kv-memory.ts';

const CPU = { info: deviceOf(CPU_PROVIDER), pointer: null, adapterNumber: 0 };

/** Owns a stage's sessions, and what they have in a device's memory. */
export class StageGraphs {
  /** In the order in which `load` brought their graphs. */
  readonly sessions: Session[] = [];
  /** Only a decoder of fixed shapes has more than one. */
  private readonly segments: { opened: readonly OpenGraph[]; isOnCpu: boolean }[] = [];
  private readonly copies: DeviceCopies;
  private weights: BoundWeights | undefined;
  private memory: KvMemory | undefined;

  constructor(
    private readonly runtime: Runtime,
    private readonly settings: SessionSettings,
  ) {
    this.copies = new DeviceCopies(runtime, settings);
  }

  /** A segment that we ourselves leave to the CPU says nothing of what the device takes. */
  get placement(): Omit<Placement, 'weight_bytes'> {
    const offered = this.segments.filter(({ isOnCpu }) => !isOnCpu);
    return joinPlacements(offered.map(({ opened }) => opened.map((one) => one.placement)));
  }

  get fromCache(): boolean {
    return this.segments.some(({ opened }) => opened.some(({ fromCache }) => fromCache));
  }

  /** Loads one segment after another, so that a compiler never holds more than one's weights. */
  async open(
    graphs: readonly (string | Uint8Array)[],
    onProgress: (fraction: number) => void,
  ): Promise<void> {
    const { runtime, settings, sessions } = this;
    const { fixed, captures, pipeline } = settings.request.decoder ?? {};
    if (pipeline) return this.openPipeline(pipeline, graphs, onProgress);
    const counts = fixed?.segments.map((one) => (one.on_cpu ? 1 : one.graphs.length)) ?? [1];
    if (sum(counts) !== graphs.length) {
      const message = `The load has ${graphs.length} graphs, and its layout has ${sum(counts)}.`;
      throw new StagecoachError('invalid_request', message, 'See docs/protocol.md.');
    }
    // Imported only here, so that a worker on the CPU never loads ONNX's large schema.
    if (fixed?.binds_weights)
      this.weights = new (await import('./bound-weights.ts')).BoundWeights(runtime, settings);
    for (const [index, count] of counts.entries()) {
      onProgress(sessions.length / graphs.length);
      const own = graphs.slice(sessions.length, sessions.length + count);
      const isOnCpu = fixed?.segments[index]?.on_cpu ?? false;
      const open = async (given: readonly (string | Uint8Array)[]): Promise<Session[]> => {
        const opened = isOnCpu
          ? [await openGraph(runtime, at(given, 0), { ...settings, device: CPU })]
          : await openGraphs(runtime, given, { ...settings, captures });
        this.segments.push({ opened, isOnCpu });
        sessions.push(...opened.map(({ session }) => session));
        return sessions.slice(-count);
      };
      const binds = !isOnCpu && own.every((graph) => typeof graph !== 'string');
      await (this.weights && binds ? this.weights.load(own, open) : open(own));
    }
    onProgress(1);
  }

  /** The device's graphs are opened together, since a prompt's and a token's may share a context. */
  private async openPipeline(
    { parts }: Pipeline,
    graphs: readonly (string | Uint8Array)[],
    onProgress: (fraction: number) => void,
  ): Promise<void> {
    const { runtime, settings, sessions } = this;
    const isOnCpu = (index: number): boolean => at(parts, index).on_cpu;
    const onDevice = await openGraphs(
      runtime,
      graphs.filter((_, index) => !isOnCpu(index)),
      settings,
    );
    this.segments.push({ opened: onDevice, isOnCpu: false });
    sessions.push(...onDevice.map(({ session }) => session));
    for (const [index, graph] of graphs.entries()) {
      onProgress(sessions.length / graphs.length);
      if (!isOnCpu(index)) continue;
      const { session } = await openGraph(runtime, graph, { ...settings, device: CPU });
      sessions.splice(index, 0, session);
    }
  }

  ofSegment(index: number): BoundGraph[] {
    return at(this.segments, index).opened.map(({ session }) => ({
      session,
      weights: this.weights?.inputsOf(session) ?? [],
    }));
  }

  /** There is one for all segments. It lies where the first of them wants its input `past`. */
  kvMemory(past: string, place: Place): KvMemory {
    const reader = this.sessions.find(({ inputs }) => inputs.some(({ name }) => name === past));
    return (this.memory ??= new KvMemory(reader ?? at(this.sessions, 0), past, place, this.copies));
  }

  release(): void {
    for (const owner of [this.memory, this.weights, this.copies]) owner?.release();
    [this.memory, this.weights] = [undefined, undefined];
    for (const session of this.sessions.splice(0)) session.release();
  }
}
