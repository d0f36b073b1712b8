import { setImmediate } from 'node:timers/promises';
import type { ModelProto } from 'onnx-buf';
import type { Blobs } from '../blobs.ts';
import { finiteMasks, fuseNorms } from './float16.ts';
import { withFusedExperts } from './fused-experts.ts';
import type { Needs } from './needs.ts';
import {
  exactActivations,
  flatNorms,
  plainOperators,
  wholeGroups,
  withoutAllowZero,
} from './operators.ts';
import { unpackTiles } from './unpack-tiles.ts';

/** A model on its way through the passes. After each pass, the host gets a turn for its other work. */
export class Rewriting {
  readonly rewrites: string[] = [];

  constructor(public model: ModelProto) {}

  async apply(
    phrase: string,
    pass: (model: ModelProto) => ModelProto | Promise<ModelProto>,
  ): Promise<void> {
    const before = this.model;
    this.model = await pass(before);
    if (this.model !== before) this.rewrites.push(phrase);
    await setImmediate();
  }

  /** Applies the passes that are for any graph, decoder or not. See `hasFinalForm` for `isFinal`. */
  async prepare(blobs: Blobs, needs: Needs, isFinal: boolean): Promise<void> {
    if (needs.failsOnAllowZero) await this.apply('Reshape without allowzero', withoutAllowZero);
    if (isFinal) return;
    if (needs.fusesExperts)
      await this.apply('fused experts', (model) => withFusedExperts(model, blobs));
    await this.apply('unpacked tiles', (model) => unpackTiles(model, blobs, { withLookups: true }));
    await this.apply('no int8 activations', exactActivations);
    await this.apply('whole groups', (model) => wholeGroups(model, needs.pairsZeroPoints));
    await this.apply('plain operators', (model) => plainOperators(model, needs.lacks));
    if (needs.float16) {
      await this.apply('fused norms', fuseNorms);
      await this.apply('finite masks', finiteMasks);
    }
    if (needs.failsOnNarrowNorms) await this.apply('flat norms', flatNorms);
  }
}
