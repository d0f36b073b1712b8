import { at, greatest } from '../../../shared/lists.ts';
import { valuesOf } from '../../../shared/tensor-values.ts';
import type { Tensor } from '../../../shared/tensor.ts';
import { deviationOf } from '../../stages/gate.ts';

/** Over all values of one output: their number, and the sums of the originals, their squares and the squared errors. */
interface Sums {
  count: number;
  values: number;
  squares: number;
  errors: number;
}

/** How far a quantised copy's outputs are from the original's, over all runs of the check. */
export class Difference {
  /** By the gate's measure. */
  largest = 0;
  private readonly sums = new Map<string, Sums>();
  private readonly labels = { all: 0, same: 0 };

  /** `labelled` names the outputs whose last axis scores labels. */
  constructor(private readonly labelled: readonly string[]) {}

  /**
   * Of the worst output. It is relative to the spread of the original's values and not to their size, since
   * logits often share a large offset that says nothing.
   */
  get error(): number {
    const errors = [...this.sums.values()].map(({ count, values, squares, errors: total }) => {
      const spread = squares - (values * values) / count;
      return total === 0 ? 0 : Math.sqrt(total / (spread > squares * 1e-9 ? spread : squares));
    });
    const worst = greatest(errors);
    return Number.isNaN(worst) ? Infinity : worst;
  }

  get sameLabels(): number | null {
    return this.labels.all > 0 ? this.labels.same / this.labels.all : null;
  }

  add(stage: string, copies: readonly Tensor[], originals: readonly Tensor[]): void {
    this.largest = Math.max(this.largest, deviationOf(copies, originals).error);
    for (const original of originals) {
      const key = `${stage}.${original.name}`;
      const sums = this.sums.get(key) ?? { count: 0, values: 0, squares: 0, errors: 0 };
      this.sums.set(key, sums);
      const copy = copies.find(({ name }) => name === original.name);
      if (copy?.shape.join() !== original.shape.join()) {
        sums.errors = Infinity;
        continue;
      }
      const [got, wanted] = [valuesOf(copy), valuesOf(original)];
      for (let index = 0; index < wanted.length; index++) {
        const [value, other] = [Number(wanted[index]), Number(got[index])];
        if (!Number.isFinite(value) && Object.is(value, other)) continue;
        sums.count += 1;
        sums.values += value;
        sums.squares += value * value;
        sums.errors += (other - value) ** 2;
      }
      if (this.labelled.includes(original.name)) this.addLabels(copy, original);
    }
  }

  private addLabels(copy: Tensor, original: Tensor): void {
    const width = original.shape.at(-1) ?? 1;
    const [got = [], wanted = []] = [copy, original].map((tensor) => {
      const scores = valuesOf(tensor) as Float32Array;
      return Array.from({ length: width > 1 ? scores.length / width : 0 }, (_, row) => {
        const own = scores.subarray(row * width, (row + 1) * width);
        return own.reduce((best, score, label) => (score > at(own, best) ? label : best), 0);
      });
    });
    this.labels.all += wanted.length;
    this.labels.same += wanted.filter((label, row) => got[row] === label).length;
  }
}
