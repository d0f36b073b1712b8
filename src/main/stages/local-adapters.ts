import {
  fits,
  heldBytesOf,
  type AdaptedMatrix,
  type Update,
} from '../../shared/decoder/adapters.ts';
import { asStagecoachError, StagecoachError } from '../../shared/errors.ts';
import { instructionSetSchema } from '../../shared/kernels.ts';
import { at, greatest, sum } from '../../shared/lists.ts';
import { UPDATES_TENSOR } from '../../shared/protocol/messages.ts';
import { ignore, SerialQueue } from '../../shared/waiting.ts';
import { misfit, readUpdates, type Adapter, type AdapterWatch } from '../models/adapter.ts';
import { isDamage } from '../models/blobs.ts';
import { readBlock } from '../models/compose.ts';
import { withAdapters } from '../models/lower/adapters.ts';
import { composeFor, composeForKernels, type Composed } from '../models/lower/for-device.ts';
import type { BlobRef } from '../models/manifest.ts';
import { productsIn, type Product } from '../models/products.ts';
import { decodeModel, encodeModel } from '../models/serialization.ts';
import type { Launched } from './launcher.ts';
import { loadOn } from './load.ts';
import type { WorkerReservation } from './reservation.ts';
import type { StageSpec } from './spec.ts';

/** While a worker takes a layer's values in, it holds them as they arrived, as a tensor, and as floats. */
const PASSING_COPIES = 3;

/** An adapter's share of one block, which has been checked against the base's graph. */
interface Layer {
  readonly updates: readonly Update[];
  readonly values: BlobRef;
  readonly products: readonly (readonly [string, Product])[];
}

/** Loads adapters into the worker of a stage that runs on this host. */
export class LocalAdapters {
  private readonly turns = new SerialQueue();
  /** The products that take updates in the worker's present graph, and how they do. */
  private products: ReadonlyMap<string, Product> = new Map();
  private adapted: readonly AdaptedMatrix[] = [];

  constructor(
    private readonly spec: StageSpec,
    private readonly reservation: WorkerReservation,
    private readonly running: Launched,
  ) {}

  /** Resolves with the function that unloads it. */
  async load(
    adapter: Adapter,
    onProgress: AdapterWatch['onProgress'],
  ): Promise<() => Promise<void>> {
    this.checkWorker(adapter);
    const watch = { signal: this.reservation.signal, onProgress };
    const attempt = async (): Promise<number> => {
      const release = await adapter.provide(this.spec.part, watch);
      try {
        onProgress?.({ text: `Loading ${adapter.name}` });
        return await this.turns.run(() => this.send(adapter));
      } finally {
        // The worker has its own copy, so the files may go, and later damage can't reach it.
        await release();
      }
    };
    // Reading has marked a damaged file as such, so the second attempt asks the members for it.
    const bytes = await attempt().catch((error: unknown) => {
      if (!isDamage(error)) throw error;
      return attempt();
    });
    return () => this.turns.run(() => this.unload(adapter, bytes));
  }

  private checkWorker({ name }: Adapter): void {
    const { worker, device } = this.running;
    const { model, preference } = this.spec;
    if (!worker.isOurs) {
      const message = `"${name}" is an adapter, and an outside worker can't take one.`;
      throw new StagecoachError('invalid_setting', message, 'Run it without --worker.');
    }
    if (device.ep === 'cpu') return;
    throw new StagecoachError(
      preference.types.includes('cpu') ? 'no_runnable_device' : 'invalid_setting',
      `"${name}" is an adapter, and those run only on the CPU. "${model.name}" is on ${device.name}.`,
      'Set the device to "auto" or "cpu" (--device), and unpin its stages.',
    );
  }

  /** Resolves with the bytes that it has reserved. */
  private async send(adapter: Adapter): Promise<number> {
    const { reservation, spec } = this;
    const layers = await this.layersOf(adapter);
    const products = new Map([...this.products, ...layers.flatMap((layer) => layer.products)]);
    const composed = products.size > this.products.size ? await this.compose(products) : undefined;
    const adapted = composed?.layout?.adapted ?? this.adapted;
    const matrixOf = (update: Update): AdaptedMatrix =>
      at(
        adapted,
        adapted.findIndex(({ name }) => name === update.matrix),
      );
    const all = layers.flatMap(({ updates }) => updates);
    if (!all.every((update) => fits(update, matrixOf(update))))
      throw misfit('an update is larger than its matrix');
    const bytes = sum(all.map((update) => heldBytesOf(update, matrixOf(update))));
    const passingBytes = PASSING_COPIES * greatest(layers.map(({ values }) => values.bytes));
    await reservation.addWeights(bytes + passingBytes);
    try {
      if (composed) await this.replaceGraph(composed);
      [this.products, this.adapted] = [products, adapted];
      for (const { updates, values } of layers) {
        const data = await spec.host.blobs.read(values.hash);
        const tensor = {
          name: UPDATES_TENSOR,
          dtype: 'uint8',
          shape: [data.length],
          data,
        } as const;
        const body = { adapter: adapter.id, updates };
        await this.running.worker.call({ op: 'add_adapter', body, tensors: [tensor] });
      }
      return bytes;
    } catch (error) {
      await this.unload(adapter, bytes).catch(ignore);
      throw error;
    } finally {
      await reservation.addWeights(-passingBytes);
    }
  }

  private async layersOf({ manifest }: Adapter): Promise<Layer[]> {
    const { host, model, part } = this.spec;
    const layers: Layer[] = [];
    for (let index = part.start; index < part.end; index++) {
      const block = at(manifest.blocks, index);
      const [values] = block.weights;
      if (!values) continue;
      const updates = await readUpdates(host.blobs, block);
      const all = productsIn(await readBlock(host.blobs, at(model.manifest.blocks, index)));
      const products = updates.map(({ matrix }) => {
        const product = all.get(matrix);
        if (!product) throw misfit(`that has no matrix ${JSON.stringify(matrix)}`);
        return [matrix, product] as const;
      });
      layers.push({ updates, values, products });
    }
    return layers;
  }

  /** The graph that the worker has loaded, with the same state, and with updates of these products. */
  private async compose(products: ReadonlyMap<string, Product>): Promise<Composed> {
    const { host, model, part } = this.spec;
    const { device, kernels } = this.running;
    const plain = instructionSetSchema.safeParse(kernels).success
      ? await composeForKernels(host.blobs, model.manifest, part)
      : await composeFor(host.blobs, model.manifest, part, device);
    if (!plain?.layout) throw new RangeError('The stage is no decoder');
    const changed = withAdapters(await decodeModel(at(plain.graphs, 0)), products);
    const layout = { ...plain.layout, adapted: changed.adapted };
    return { ...plain, graphs: [await encodeModel(changed.model)], layout };
  }

  private async replaceGraph(composed: Composed): Promise<void> {
    const { worker, device } = this.running;
    const kernels = instructionSetSchema.safeParse(this.running.kernels).data;
    const load = { ...this.spec.loadOptions, composed, device, kernels, keepsState: true };
    await loadOn(worker, load, this.reservation.signal).catch((error: unknown) => {
      // Its old graph is gone.
      worker.fail(asStagecoachError(error));
      throw error;
    });
  }

  private async unload({ id }: Adapter, bytes: number): Promise<void> {
    await this.running.worker.call({ op: 'drop_adapter', body: { adapter: id } });
    await this.reservation.addWeights(-bytes);
  }
}
