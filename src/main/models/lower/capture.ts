// WebGPU can record the commands of a run and replay them, which spares the CPU its work on every node.
// A replay does nothing on the CPU, so whatever changes from token to token must be in the GPU's memory.
import type { ModelProto } from 'onnx-buf';
import type { DecoderLayout, FeedInfo } from '../../../shared/decoder/layout.ts';
import { isKv } from '../../../shared/decoder/state.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { Flow } from '../cut/flow.ts';
import { integerAttribute } from '../nodes.ts';
import { declare, graphOf } from '../ports.ts';
import { replaceNodes } from './edit.ts';
import { GQA_INPUT } from './windows.ts';

const LAST_POSITION: FeedInfo = {
  name: 'stagecoach.last_position',
  role: 'last_position',
  dtype: 'int32',
  rank: 1,
};
const END: FeedInfo = { name: 'stagecoach.end', role: 'end', dtype: 'int32', rank: 0 };

/** WebGPU has all of these, and for one token none reads a value back. */
const REPLAYED = new Set(
  `Add Cast Concat Constant Expand FastGelu Gather GatherBlockQuantized Gelu GroupQueryAttention MatMul
   MatMulNBits Mul QMoE QuickGelu ReduceSum Reshape RotaryEmbedding Shape Sigmoid Slice
   SimplifiedLayerNormalization SkipSimplifiedLayerNormalization Split Tanh Transpose`.split(/\s+/),
);

/** The decoder with the text's length as inputs, in place of a mask that grows. Undefined if it can't be replayed. */
export function forCapture(
  original: ModelProto,
  layout: DecoderLayout,
): { model: ModelProto; layout: DecoderLayout } | undefined {
  // Recurrent state lies in the PC's memory.
  if (layout.state.length === 0 || !layout.state.every(isKv)) return undefined;
  const model = replaceNodes(original, (node, edit) => {
    if (node.opType !== 'GroupQueryAttention') return false;
    const input = node.input
      .with(GQA_INPUT.lastIndexes, LAST_POSITION.name)
      .with(GQA_INPUT.length, END.name);
    edit.keep({ ...node, input });
    return true;
  });
  const graph = graphOf(model);
  const flow = new Flow(graph);
  const masks = layout.feeds.flatMap(({ name, role }) => (role === 'attention_mask' ? name : []));
  const isReplayable = graph.node.every((node) => {
    // Attention to a window takes another program, which WebGPU can't record.
    const window = integerAttribute(node, 'local_window_size');
    return REPLAYED.has(node.opType) && (window <= 0 || window >= layout.context);
  });
  if (!isReplayable || masks.some((name) => flow.readersOf(name).length > 0)) return undefined;
  const isKept = ({ name }: { name: string }): boolean => !masks.includes(name);
  const input = [
    ...graph.input.filter(isKept),
    declare(LAST_POSITION.name, DTYPES.int32.onnx, [1]),
    declare(END.name, DTYPES.int32.onnx, []),
  ];
  const feeds = [...layout.feeds.filter(isKept), LAST_POSITION, END];
  return {
    model: { ...model, graph: { ...graph, input } },
    layout: { ...layout, feeds, captures: true },
  };
}
