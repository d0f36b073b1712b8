import type { ValueInfoProto } from 'onnx-buf';
import { feedShape, type Frame } from '../../../shared/decoder/fixed-feeds.ts';
import type { FixedFeed } from '../../../shared/decoder/layout.ts';
import type { KvTensor } from '../../../shared/decoder/state.ts';
import { StagecoachError } from '../../../shared/errors.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { declare } from '../ports.ts';
import { Edit } from './edit.ts';

export function unfixable(reason: string): StagecoachError {
  return new StagecoachError(
    'architecture_unsupported',
    `This device needs fixed shapes, which the model can't be given: ${reason}.`,
    "Use --device auto, or add the model from its safetensors files or from onnxruntime-genai's builder.",
  );
}

/** The edit that makes one graph of a fixed decoder. It notes the feeds that the graph asks for. */
export class FixedEdit extends Edit {
  readonly feeds = new Map<string, FixedFeed>();

  constructor(readonly frame: Frame) {
    super();
  }

  feed(feed: Omit<FixedFeed, 'name'> & { name?: string }): string {
    const {
      name = `stagecoach.${feed.role}.${feed.dtype}${feed.window ? `.${feed.window}` : ''}`,
    } = feed;
    this.feeds.set(name, { ...feed, name });
    return name;
  }

  declareFeed({ name, role, dtype }: FixedFeed): ValueInfoProto {
    return declare(name, DTYPES[dtype].onnx, feedShape(role, this.frame));
  }

  /**
   * Makes the cache's output from `fresh`, the chunk's `[1, heads, tokens, size]` keys or values.
   * A graph that writes the cache itself also clears all that follows them.
   */
  store({ past, present, dtype }: KvTensor, fresh: string): string {
    if (this.frame.writer === 'worker') return this.node('Identity', [fresh], present);
    const placement = this.feed({ role: 'placement', dtype });
    const spread = this.frame.tokens === 1 ? 'Mul' : 'MatMul';
    const placed = this.node(spread, [placement, fresh], `${present}/placed`);
    return this.node('Where', [this.feed({ role: 'kept', dtype: 'bool' }), past, placed], present);
  }
}
