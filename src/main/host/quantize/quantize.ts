// Makes a quantised copy of a graph: it measures ranges on most of the examples, has the graph rounded to
// them, compares the copy with the original on the other examples, and puts it through the NPUs' gates.
import { isFirstAmdNpu } from '../../../shared/amd.ts';
import { formatFraction } from '../../../shared/devices.ts';
import { asStagecoachError, codeOf, StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import {
  DEFAULT_QDQ_TOLERANCE,
  formatDifference,
  LEAST_EXAMPLES,
  type NpuCheck,
  type QdqFormat,
  type QdqOrder,
  type QdqReport,
} from '../../../shared/qdq.ts';
import type { Tensor } from '../../../shared/tensor.ts';
import { ignore, onAbort } from '../../../shared/waiting.ts';
import { invalidInput } from '../../batches/items.ts';
import { runGraph } from '../../engine/run-graph.ts';
import { composeModel } from '../../models/compose.ts';
import { encodeManifest, type GraphManifest, type Model } from '../../models/manifest.ts';
import { sha256 } from '../../models/blobs.ts';
import { checkName, freeName } from '../../models/names.ts';
import { describePart, stageRangesOf } from '../../models/part.ts';
import { graphOf } from '../../models/ports.ts';
import { MEASURES, summaryOf, type Summary } from '../../models/qdq/calibration.ts';
import type { QdqStep } from '../../models/sources/job.ts';
import { offersOf } from '../../network/peers.ts';
import { Route, type RunCheck } from '../../placement/route.ts';
import { isNpuOrSimulator } from '../../stages/gate.ts';
import { LocalStage } from '../../stages/local-stage.ts';
import { WorkerReservation } from '../../stages/reservation.ts';
import { sampleRunWith } from '../../stages/sample-run.ts';
import { check } from '../doctor-check.ts';
import type { Call } from '../services.ts';
import { Difference } from './difference.ts';
import { examplesIn, type Example } from './examples.ts';

type Graph = Model<GraphManifest>;

/** One example in so many is kept for the check, which would flatter the copy on those that gave its ranges. */
const CHECKED_EVERY = 4;
const ADVISED_EXAMPLES = 100;
/** What one bad example can cause. Anything else ends the work. */
const EXAMPLE_FAULTS =
  /^(invalid_request|media_|file_unreadable|file_damaged|context_exceeded|runtime_error)/;

export class Quantization {
  private readonly unpins: (() => void)[] = [];
  private readonly notes: string[] = [];
  private readonly skipped: { name: string; error: StagecoachError }[] = [];
  /** What each stage got in the first run, for the gate. */
  private readonly gateInputs = new Map<number, readonly Tensor[]>();

  constructor(
    private readonly call: Call,
    private readonly original: Graph,
    private readonly order: QdqOrder,
  ) {}

  /** `paths` are those of the order's examples on the disk. */
  async run(paths: readonly string[]): Promise<QdqReport> {
    const { call, original, order } = this;
    const { host, signal, onProgress } = call;
    try {
      if (order.name !== undefined) this.checkFree(order.name);
      // The original may be removed meanwhile.
      this.unpins.push(
        await host.store.pin(host.store.filesOf(original.id).map(({ hash }) => hash)),
      );
      onProgress({ text: 'Reading the examples' });
      const { examples, found } = await examplesIn(paths, original.manifest, signal);
      if (examples.length === 0) this.checkEnough(0);
      if (found > examples.length)
        this.notes.push(`Of ${found} examples, ${examples.length} were taken.`);
      const prepared = await this.import(original, { kind: 'prepare' });
      const { summaries, checking, calibrated } = await this.calibrate(prepared, examples);
      const { copy, format, difference } = await this.round(prepared, summaries, checking);
      if (calibrated + checking.length < ADVISED_EXAMPLES / 4)
        this.notes.push(`So few examples say little. About ${ADVISED_EXAMPLES} are usual.`);
      const report = {
        ...{ format, error: difference.error, same_labels: difference.sameLabels },
        ...{ calibrated_on: calibrated, checked_on: checking.length },
      };
      const added = await this.add(copy, report, difference.largest);
      return {
        name: added.name,
        id: added.id,
        ...report,
        npus: await this.gate(added),
        notes: this.notes,
      };
    } finally {
      for (const unpin of this.unpins) unpin();
      await host.sweep();
    }
  }

  private checkFree(name: string): void {
    checkName(name);
    if (!this.call.host.store.entries().some((entry) => [entry.name, entry.id].includes(name)))
      return;
    const remedy = 'Give the copy another name. It never replaces a model.';
    throw new StagecoachError('invalid_request', `"${name}" is in use.`, remedy, 'name');
  }

  private checkEnough(count: number): void {
    if (count >= LEAST_EXAMPLES) return;
    const [first] = this.skipped;
    throw invalidInput(
      `Quantising needs at least ${LEAST_EXAMPLES} examples, and got ${count} that it can use.` +
        (first ? ` "${first.name}" failed: ${first.error.message}` : ''),
      first?.error.remedy ??
        `Give about ${ADVISED_EXAMPLES} inputs like those that the model will get.`,
    );
  }

  private async import(source: Graph, qdq: QdqStep): Promise<Graph> {
    const { host, signal, onProgress } = this.call;
    const wanted = { source: '', restates: source.id, qdq };
    const { id, unpin } = await host.importer.import(wanted, signal, onProgress);
    this.unpins.push(unpin);
    const manifest = (await host.store.manifest(id)) as GraphManifest;
    return { id, name: source.name, manifest, isPrivate: true };
  }

  /** Runs all examples, so that those that can't be read are known before some are set aside for the check. */
  private async calibrate(
    prepared: Graph,
    examples: readonly Example[],
  ): Promise<{ summaries: (Summary | null)[]; checking: Example[]; calibrated: number }> {
    const { manifest } = prepared;
    const runs = manifest.blocks.map((): Tensor[] => []);
    const checking: Example[] = [];
    let [good, measured] = [0, [] as [stage: number, measures: Tensor][]];
    const after: RunCheck['after'] = ({ part }, inputs, outputs) => {
      const own = outputs.find(({ name }) => name === MEASURES);
      if (own) measured.push([part.start, { ...own, data: new Uint8Array(own.data) }]);
      if (!this.gateInputs.has(part.start)) this.gateInputs.set(part.start, inputs);
      return Promise.resolve(outputs);
    };
    await this.onCpu(prepared, async (route) => {
      route.check = { after };
      for (const [index, example] of examples.entries()) {
        this.call.onProgress({ text: 'Measuring ranges', fraction: index / examples.length });
        measured = [];
        try {
          await this.runExample(example, route);
        } catch (error) {
          if (route.cause || !EXAMPLE_FAULTS.test(String(codeOf(error)))) throw error;
          this.skipped.push({ name: example.name, error: asStagecoachError(error) });
          continue;
        }
        if (++good % CHECKED_EVERY === 0) checking.push(example);
        else for (const [stage, own] of measured) at(runs, stage).push(own);
      }
    });
    this.checkEnough(good);
    const [first] = this.skipped;
    if (first) {
      const left = `${this.skipped.length} of ${examples.length} examples could not be used`;
      this.notes.push(`${left}. "${first.name}" failed: ${first.error.message}`);
    }
    const unreached = manifest.blocks.findIndex(
      ({ outputs }, index) => outputs.some(({ name }) => name === MEASURES) && !runs[index]?.length,
    );
    if (unreached >= 0) {
      const stage = describePart(manifest, { start: unreached, end: unreached + 1 });
      throw invalidInput(`No example reached the stage "${stage}".`, 'Add examples that do.');
    }
    const summaries = runs.map((own) => (own.length > 0 ? summaryOf(own) : null));
    return { summaries, checking, calibrated: good - checking.length };
  }

  /** The copy in the first format that is near enough to the original. */
  private async round(
    prepared: Graph,
    summaries: (Summary | null)[],
    examples: readonly Example[],
  ): Promise<{ copy: Graph; format: QdqFormat; difference: Difference }> {
    const { tolerance = DEFAULT_QDQ_TOLERANCE } = this.order;
    const errors: string[] = [];
    for (const format of await this.formatsFor(prepared)) {
      const copy = await this.import(prepared, { kind: 'round', format, summaries });
      const difference = await this.compare(copy, format, examples);
      const { error, largest } = difference;
      if (error <= tolerance && Number.isFinite(largest)) {
        if (errors.length > 0) this.notes.push(`It would have differed ${errors.join(' and ')}.`);
        return { copy, format, difference };
      }
      const amount = Number.isFinite(error) ? `by ${formatDifference(error)}` : 'altogether';
      errors.push(`${amount} as ${format}`);
    }
    throw new StagecoachError(
      'numeric_gate_failed',
      `Nothing was added, since the copy's results differ from the original's ${errors.join(' and ')}. ` +
        `Up to ${formatFraction(tolerance)} is allowed.`,
      'Give more examples, or raise the tolerance (--tolerance).',
    );
  }

  /** The makers recommend 8 bits for convolutional networks, and 16 for the activations of transformers. */
  private async formatsFor({ manifest }: Graph): Promise<QdqFormat[]> {
    const { host } = this.call;
    if (this.order.format) return [this.order.format];
    if ((await host.hardware.list({})).devices.some(isFirstAmdNpu)) return ['xint8'];
    const operators = new Set<string>();
    for (const range of stageRangesOf(manifest)) {
      const { node } = graphOf(await composeModel(host.store.blobs, manifest, range));
      for (const { opType } of node) operators.add(opType);
    }
    const isConvolutional = operators.has('Conv') && !operators.has('LayerNormalization');
    return isConvolutional ? ['a8w8', 'a16w8'] : ['a16w8'];
  }

  /** Each stage of the copy gets what the original's got. */
  private async compare(
    copy: Graph,
    format: QdqFormat,
    examples: readonly Example[],
  ): Promise<Difference> {
    const { manifest } = this.original;
    const labelled = manifest.task && 'labels' in manifest.task ? manifest.task : undefined;
    const difference = new Difference(labelled && 'output' in labelled ? [labelled.output] : []);
    await this.onCpu(this.original, (route) =>
      this.onCpu(copy, async (rounded) => {
        const after: RunCheck['after'] = async (stage, inputs, outputs, signal) => {
          const twin = at(rounded.stages, route.stages.indexOf(stage));
          difference.add(
            String(stage.part.start),
            await rounded.run(twin, inputs, signal),
            outputs,
          );
          return outputs;
        };
        route.check = { after };
        for (const [index, example] of examples.entries()) {
          const text = `Comparing ${format} with the original`;
          this.call.onProgress({ text, fraction: index / examples.length });
          await this.runExample(example, route);
        }
      }),
    );
    return difference;
  }

  /** A route of its own on this PC's CPU, so that no example reaches a peer, and no device's rounding counts. */
  private async onCpu(model: Graph, work: (route: Route) => Promise<void>): Promise<void> {
    const { host, signal } = this.call;
    // The owner's pins go by the name, and must not move this off the CPU.
    const unpinned = { ...model, name: `${model.name}, to quantise` };
    const specs = stageRangesOf(model.manifest).map((range) => {
      const part = { ...range, context: 0, slots: 0 };
      return host.stages.specFor(unpinned, part, { device: 'cpu', adapter: null, worker: null });
    });
    const claims = specs.map((spec) => spec.claim());
    await host.routes.makeWay((released) => !host.ledger.shortfall(claims, released));
    signal.throwIfAborted();
    const stages = host.ledger.reserve(`"${model.name}"`, claims).map((granted, index) => {
      const spec = at(specs, index);
      return new LocalStage(spec, new WorkerReservation(spec, granted));
    });
    const route = new Route(model, stages, 0);
    const stopListening = onAbort(signal, () => void route.close());
    try {
      await work(route);
    } finally {
      stopListening();
      await route.close();
    }
  }

  private async runExample(example: Example, route: Route): Promise<void> {
    const { host, signal } = this.call;
    const { model } = route;
    signal.throwIfAborted();
    await example.run({
      ...{ blobs: host.store.blobs, text: host.text, media: host.media, engine: host.engine },
      ...{ model, signal, onProgress: ignore, note: ignore },
      use: (work) => work(route),
      run: (inputs) => runGraph(route, model.manifest as GraphManifest, inputs, signal),
    });
  }

  /** The copy is private, since its ranges come from the owner's examples. */
  private async add(
    copy: Graph,
    { format, error }: Pick<QdqReport, 'format' | 'error'>,
    largestError: number,
  ): Promise<Graph> {
    const { call, original, order } = this;
    const { store, network } = call.host;
    const note = `It is quantised to ${format}. On examples, its results differed from the float32 model's by ${formatDifference(error)}.`;
    const manifest = {
      ...copy.manifest,
      inputs: copy.manifest.inputs.filter(({ optional }) => !optional),
      notes: [...copy.manifest.notes, note],
      qdq: { format, largest_error: largestError },
    };
    const bytes = encodeManifest(manifest);
    const id = sha256(bytes);
    this.unpins.push(await store.pin([id]));
    await store.blobs.write([bytes]);
    await store.manifest(id);
    call.signal.throwIfAborted();
    if (order.name !== undefined) this.checkFree(order.name);
    const inUse = [...store.entries(), ...offersOf(network.online())];
    const name =
      order.name ?? freeName({ id, name: `${original.name}-${format}` }, inUse, undefined);
    const settings = store
      .entriesOf(original.id)
      .find((entry) => entry.task_settings)?.task_settings;
    const [same] = store.entriesOf(id);
    // The same examples give the same copy again.
    if (!store.has(name)) {
      const added_at = new Date().toISOString();
      const isPrivate = same?.private ?? true;
      store.put({ name, id, private: isPrivate, kept: false, added_at, task_settings: settings });
    }
    return store.model(name) as Promise<Graph>;
  }

  /** Each NPU compiles each stage, and runs it on an example. A later load uses what was compiled. */
  private async gate(model: Graph): Promise<NpuCheck[]> {
    const { call } = this;
    const { devices } = await call.host.hardware.list({});
    const checks: NpuCheck[] = [];
    for (const range of stageRangesOf(model.manifest)) {
      const inputs = this.gateInputs.get(range.start);
      const { devices: allowed } = call.host.stages.specFor(model, {
        ...range,
        context: 0,
        slots: 0,
      });
      for (const device of inputs ? allowed.filter(isNpuOrSimulator) : []) {
        const test = { type: 'stored', model, range, sample: sampleRunWith(inputs ?? []) } as const;
        checks.push({ ...(await check(call, test, device)), device_name: device.name });
      }
    }
    if (checks.length === 0) {
      const hasNpu = devices.some(({ type }) => type === 'npu');
      const why = hasNpu ? 'The settings keep it off the NPU' : 'No NPU was found on this PC';
      this.notes.push(`${why}, so none has tried it.`);
    }
    return checks;
  }
}
