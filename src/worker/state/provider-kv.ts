// Keys and values that never leave the provider, as with OpenVINO's language models. It holds one text.
import type { Tensor } from '../../shared/tensor.ts';
import type { Session } from '../runtime/session.ts';
import type { Binding, Row, State } from './state.ts';

/** Keeps each slot's tokens, so that it can give the provider a text again from its start. */
export class ProviderKv implements State {
  private readonly texts = new Map<number, number[]>();
  /** The text that the provider has. Undefined if that is not known, as after a run that failed. */
  private held: { slot: number; length: number } | undefined;

  constructor(private readonly sessions: readonly Session[]) {}

  bind(): Binding {
    return {};
  }

  /** Adds a row's tokens to its text, and has `compute` run those that the provider lacks. */
  async run(
    row: Row,
    ids: readonly number[],
    compute: (lacking: Row, ids: number[]) => Promise<Tensor[]>,
  ): Promise<Tensor[]> {
    const { slot, position } = row;
    const text = (this.texts.get(slot) ?? []).slice(0, position).concat(ids);
    this.texts.set(slot, text);
    if (this.held?.slot === slot && this.held.length > position) this.held = undefined;
    // On an NPU or a GPU, OpenVINO computes the whole text again for each chunk. So a prompt goes at once.
    if (row.needsLogits === false) return [];
    const start = this.held?.slot === slot ? this.held.length : 0;
    this.held = undefined;
    // There, going back to any other position than 0 loses the cache without an error.
    for (const { runtime, pointer } of start === 0 ? this.sessions : [])
      runtime.call('SetEpDynamicOptions', pointer, ['kvcache_rewind'], ['0'], 1);
    const lacking = { ...row, position: start, length: text.length - start };
    const outputs = await compute(lacking, text.slice(start));
    this.held = { slot, length: text.length };
    return outputs;
  }

  forget(slot: number): void {
    this.texts.delete(slot);
    if (this.held?.slot === slot) this.held = undefined;
  }
}
