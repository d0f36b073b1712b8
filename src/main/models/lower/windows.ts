import type { ModelProto } from 'onnx-buf';
import { isKv, WINDOW_INPUTS, type StateTensor } from '../../../shared/decoder/state.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { Flow } from '../cut/flow.ts';
import { integerAttribute } from '../nodes.ts';
import { declare, graphOf } from '../ports.ts';

/** Where `GroupQueryAttention` takes these inputs. */
export const GQA_INPUT = {
  pastKeys: 3,
  lastIndexes: 5,
  length: 6,
  cosines: 7,
  sines: 8,
  positions: 9,
  bias: 10,
  sinks: 11,
};

/**
 * Adds `window` to those keys and values of a graph that `slideWindows` can keep in a short buffer.
 * It is only for a model whose attention works in place.
 */
export function withWindows(model: ModelProto, state: readonly StateTensor[]): StateTensor[] {
  const flow = new Flow(graphOf(model));
  return state.map((tensor) => {
    const [attention] = flow.readersOf(tensor.past);
    if (!isKv(tensor) || attention?.opType !== 'GroupQueryAttention') return tensor;
    const window = integerAttribute(attention, 'local_window_size');
    // A bias, and the scores as an output, have a column for each position of the whole text.
    const spansText = Boolean(attention.input[GQA_INPUT.bias]) || Boolean(attention.output[3]);
    const slidesItself = integerAttribute(attention, 'sliding_window_cache') !== 0;
    return window > 0 && !spansText && !slidesItself ? { ...tensor, window } : tensor;
  });
}

/**
 * Lets windowed attention run on a buffer that holds only the latest tokens. A token's place in the
 * buffer then differs from its position in the text, so the worker gives attention both.
 *
 * The runtime's own `sliding_window_cache` is not used: it drops all but the window, so a rejected
 * draft token could not be taken back.
 */
export function slideWindows(model: ModelProto, state: readonly StateTensor[]): ModelProto {
  const graph = graphOf(model);
  const windowed = new Set(state.filter(isKv).flatMap(({ past, window }) => (window ? past : [])));
  const node = graph.node.map((original) => {
    if (!windowed.has(original.input[GQA_INPUT.pastKeys] ?? '')) return original;
    const input = [...original.input];
    input[GQA_INPUT.lastIndexes] = WINDOW_INPUTS.lastIndexes;
    input[GQA_INPUT.length] = WINDOW_INPUTS.length;
    if (integerAttribute(original, 'do_rotary') && !input[GQA_INPUT.positions])
      input[GQA_INPUT.positions] = WINDOW_INPUTS.positions;
    return { ...original, input };
  });
  const input = [
    ...graph.input,
    declare(WINDOW_INPUTS.lastIndexes, DTYPES.int32.onnx, [null]),
    declare(WINDOW_INPUTS.length, DTYPES.int32.onnx, []),
    declare(WINDOW_INPUTS.positions, DTYPES.int64.onnx, [null, null]),
  ];
  return { ...model, graph: { ...graph, node, input } };
}
