import {
  bytesOfUpdates,
  fits,
  type AdaptedMatrix,
  type Update,
} from '../../shared/decoder/adapters.ts';
import type { DecoderLayout } from '../../shared/decoder/layout.ts';
import { invalidStep } from '../../shared/decoder/step.ts';
import type { Runtime } from '../runtime/library.ts';
import type { Binding, Row, State } from '../state/state.ts';
import { FusedUpdates } from './fused-updates.ts';
import { PlainUpdates } from './plain-updates.ts';

/** A stage's adapters. It binds them to a run as state is bound, each to the rows that name it. */
export class Adapters implements State {
  /** By their ids. A number is never used twice, and 0 stands for none. */
  private readonly numbers = new Map<string, number>();
  private lastNumber = 0;
  private matrices: readonly AdaptedMatrix[] = [];
  private readonly fused: FusedUpdates;
  private readonly plain: PlainUpdates;

  constructor(runtime: Runtime, layout: DecoderLayout | undefined) {
    this.fused = new FusedUpdates(runtime);
    this.plain = new PlainUpdates(runtime, layout?.packs === true);
    this.follow(layout);
  }

  /** Takes the layout of a graph that has replaced the one before. It may only add matrices at the end. */
  follow(layout: DecoderLayout | undefined): void {
    const matrices = layout?.adapted ?? [];
    const earlier = matrices.slice(0, this.matrices.length);
    if (JSON.stringify(earlier) !== JSON.stringify(this.matrices))
      throw invalidStep('The new graph does not adapt all the matrices that the old one did.');
    for (const matrix of matrices.slice(earlier.length))
      if (!matrix.is_fused) this.plain.addMatrix(matrix);
    this.matrices = matrices;
  }

  /** Adds some of an adapter's updates. `bytes` has their values. */
  add(id: string, updates: readonly Update[], bytes: Uint8Array): void {
    if (bytes.length !== bytesOfUpdates(updates))
      throw invalidStep("An adapter's values do not have the size that its updates call for.");
    // A copy, since a frame's tensor may start at any address.
    const values = new Float32Array(new Uint8Array(bytes).buffer);
    if (!values.every(Number.isFinite)) throw invalidStep("An adapter's values are not finite.");
    const number = this.numbers.get(id) ?? ++this.lastNumber;
    this.numbers.set(id, number);
    let end = 0;
    for (const update of updates) {
      const index = this.matrices.findIndex(({ name }) => name === update.matrix);
      const matrix = this.matrices[index];
      if (!matrix || !fits(update, matrix))
        throw invalidStep(`The graph takes no such update of "${update.matrix}".`);
      const down = values.subarray(end, (end += update.rank * update.columns));
      const up = values.subarray(end, (end += update.rank * update.rows));
      if (matrix.is_fused) this.fused.add(number, index, update, down, up);
      else this.plain.add(number, update, down, up);
    }
  }

  drop(id: string): void {
    const number = this.numbers.get(id);
    if (number === undefined) return;
    this.numbers.delete(id);
    this.fused.drop(number);
    this.plain.drop(number);
  }

  bind(rows: readonly Row[]): Binding {
    const spans = rows.map(({ adapter, length }) => {
      const number = adapter === undefined ? 0 : this.numbers.get(adapter);
      if (number === undefined) throw invalidStep('A step names an adapter that is not loaded.');
      return { adapter: number, tokens: length };
    });
    const bindings = [
      this.matrices.some(({ is_fused: isFused }) => isFused) ? this.fused.bind(spans) : {},
      this.plain.bind(spans),
    ];
    return {
      feeds: bindings.flatMap(({ feeds = [] }) => feeds),
      reads: bindings.flatMap(({ reads = [] }) => reads),
    };
  }

  dispose(): void {
    this.fused.dispose();
    this.plain.dispose();
  }
}
