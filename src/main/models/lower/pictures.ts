// Makes a stage's graph for the CPU take pictures. The stored blocks are those of the text model, so a
// device or a worker that takes only text gets the graph that it would get of a model without a tower.
import { create } from '@bufbuild/protobuf';
import { GraphProtoSchema, type GraphProto, type NodeProto, type ValueInfoProto } from 'onnx-buf';
import { PICTURE_INPUTS, type PictureLayout } from '../../../shared/decoder/pictures.ts';
import { isKv, type KvTensor } from '../../../shared/decoder/state.ts';
import { KERNEL_DOMAIN } from '../../../shared/kernels.ts';
import { at } from '../../../shared/lists.ts';
import { DTYPES } from '../../../shared/tensor.ts';
import { attributeNamed, integerAttribute, makeNode, renameTensors } from '../nodes.ts';
import type { Pictures } from '../pictures.ts';
import { declare, graphOf } from '../ports.ts';
import { constantsOf, Edit, withEdit } from './edit.ts';
import { FLOAT, is, type Decoder } from './kernel-edit.ts';
import { pairsIn } from './rotary.ts';
import { GQA_INPUT } from './windows.ts';

const GQA = 'com.microsoft:GroupQueryAttention';
/** Where our `Attention` is told that its tokens see each other (native/operators.c). */
const SEES_AHEAD_INPUT = 8;
const HIDDEN_SCORE = -1e30;

const PORTS = {
  isPicture: declare(PICTURE_INPUTS.isPicture, DTYPES.int32.onnx, [1]),
  embeddings: declare(PICTURE_INPUTS.embeddings, FLOAT, [null, null, null]),
  positions: declare(PICTURE_INPUTS.positions, DTYPES.int64.onnx, [null, null]),
  turns: [
    declare(PICTURE_INPUTS.cosines, FLOAT, [null, null]),
    declare(PICTURE_INPUTS.sines, FLOAT, [null, null]),
    declare(PICTURE_INPUTS.rows, DTYPES.int64.onnx, [null, null]),
  ],
};

function edited(
  { model, layout }: Decoder,
  edit: Edit,
  ports: readonly ValueInfoProto[],
  pictures: Partial<PictureLayout>,
): Decoder {
  const input = [...new Set([...graphOf(model).input, ...ports])];
  return {
    model: withEdit(model, edit, { input }),
    layout: { ...layout, pictures: { embeds: false, ...layout.pictures, ...pictures } },
  };
}

function isPicture(edit: Edit, reader: string): string {
  const to = BigInt(DTYPES.bool.onnx);
  return edit.node('Cast', [PICTURE_INPUTS.isPicture], `${reader}/is_picture`, { to });
}

/** Lets a picture's embeddings take the place of the tokens', and gives attention M-RoPE's positions. */
export function withPictureInputs(decoder: Decoder, { embedded, rotary }: Pictures): Decoder {
  const { node: nodes } = graphOf(decoder.model);
  const embeds = nodes.some(({ output }) => output.includes(embedded));
  const turns = nodes.some((node) => is(node, GQA)) ? rotary : undefined;
  const edit = new Edit();
  for (const node of nodes) {
    if (node.output.includes(embedded)) {
      const ofTokens = `${embedded}/of_tokens`;
      edit.keep(renameTensors(node, (name) => (name === embedded ? ofTokens : name)));
      const choices = [PICTURE_INPUTS.embeddings, ofTokens];
      edit.node('Where', [isPicture(edit, embedded), ...choices], embedded);
    } else edit.keep(turns && is(node, GQA) ? turnedFurther(edit, node, turns.length) : node);
  }
  const ports = [embeds ? [PORTS.isPicture, PORTS.embeddings] : [], turns ? PORTS.turns : []];
  return edited(decoder, edit, ports.flat(), { embeds, rotary: turns });
}

function turnedFurther(edit: Edit, attention: NodeProto, pairs: number): NodeProto {
  const { rows, cosines, sines } = PICTURE_INPUTS;
  const turned = ['num_heads', 'kv_num_heads'].map((heads, index) => {
    const input = at(attention.input, index);
    return edit.node(
      'com.microsoft:RotaryEmbedding',
      [input, rows, cosines, sines],
      `${input}/mrope`,
      {
        num_heads: BigInt(integerAttribute(attention, heads)),
        rotary_embedding_dim: BigInt(2 * pairs),
      },
    );
  });
  return { ...attention, input: [...turned, ...attention.input.slice(2)] };
}

/** Lets all tokens of a picture's step see each other. It follows the passes for our kernels and for windows. */
export function withBidirectionalPictures(decoder: Decoder, { bidirectional }: Pictures): Decoder {
  if (!bidirectional) return decoder;
  const graph = graphOf(decoder.model);
  const constants = constantsOf(graph);
  const caches = decoder.layout.state.filter(isKv);
  const edit = new Edit();
  let attention: PictureLayout['bidirectional'];
  for (const node of graph.node) {
    const applies = (window: string): boolean =>
      bidirectional === 'all' || integerAttribute(node, window) > 0;
    const keys = caches.find(({ past }) => past === node.input[GQA_INPUT.pastKeys]);
    if (is(node, `${KERNEL_DOMAIN}:Attention`) && applies('window')) {
      const given = Array.from({ length: SEES_AHEAD_INPUT }, (_, index) => node.input[index] ?? '');
      edit.keep({ ...node, input: [...given, PICTURE_INPUTS.isPicture] });
      attention = 'kernels';
    } else if (is(node, GQA) && keys && applies('local_window_size')) {
      const pairs = pairsIn(constants.get(node.input[GQA_INPUT.cosines] ?? ''));
      attendAgainInPictures(edit, node, keys, pairs ?? 0);
      attention = 'runtime';
    } else edit.keep(node);
  }
  if (!attention) return decoder;
  const ports = [PORTS.isPicture, ...(attention === 'runtime' ? [PORTS.positions] : [])];
  return edited(decoder, edit, ports, { bidirectional: attention });
}

/**
 * The runtime's attention is causal. It still fills the cache for a picture, and plain operators then
 * attend to that again. Text takes the other branch, and so keeps the fused operator's speed and results.
 */
function attendAgainInPictures(edit: Edit, node: NodeProto, keys: KvTensor, pairs: number): void {
  const output = at(node.output, 0);
  const causal = edit.keep({ ...node, output: node.output.with(0, `${output}/causal`) });
  const branch = (nodes: NodeProto[]): GraphProto => {
    const name = at(at(nodes, nodes.length - 1).output, 0);
    return create(GraphProtoSchema, { name, node: nodes, output: [declare(name, FLOAT, null)] });
  };
  const inPicture = seeingAhead(node, keys, pairs);
  for (const [name, constant] of inPicture.constants) edit.constants.set(name, constant);
  edit.node('If', [isPicture(edit, 'attention')], output, {
    then_branch: branch(inPicture.nodes),
    else_branch: branch([makeNode('Identity', [causal], [`${output}/of_text`])]),
  });
}

/** Attention of one sequence's step to all that its cache holds. Only a window hides any of it. */
function seeingAhead(node: NodeProto, { heads: groups, size }: KvTensor, pairs: number): Edit {
  const edit = new Edit();
  const { positions } = PICTURE_INPUTS;
  const fresh = (): string => `${at(node.output, 0)}/ahead_${edit.nodes.length}`;
  const step = (operator: string, ...inputs: string[]): string =>
    edit.node(operator, inputs, fresh());
  const shaped = (input: string, ...shape: number[]): string => edit.reshape(input, fresh(), shape);
  const integer = (value: number | number[]): string => edit.constant('int64', value);
  const heads = integerAttribute(node, 'num_heads');

  const last = edit.node('Cast', [at(node.input, GQA_INPUT.lastIndexes)], fresh(), {
    to: BigInt(DTYPES.int64.onnx),
  });
  const held = shaped(step('Add', last, integer(1)), 1);
  const [keys = '', values = ''] = [1, 2].map((side) =>
    step('Slice', at(node.output, side), integer([0]), held, integer([2])),
  );
  let query = at(node.input, 0);
  if (integerAttribute(node, 'do_rotary')) {
    const tables = node.input.slice(GQA_INPUT.cosines, GQA_INPUT.positions);
    query = edit.node('com.microsoft:RotaryEmbedding', [query, positions, ...tables], fresh(), {
      num_heads: BigInt(heads),
      rotary_embedding_dim: BigInt(2 * pairs),
    });
  }
  const scale = attributeNamed(node, 'scale')?.f ?? size ** -0.5;
  const scaled = shaped(step('Mul', query, edit.constant('float32', scale)), 1, -1, heads, size);
  const grouped = shaped(edit.transpose(scaled, fresh(), [0, 2, 1, 3]), 1, groups, -1, size);
  const products = step('MatMul', grouped, edit.transpose(keys, fresh(), [0, 1, 3, 2]));
  let scores = shaped(products, 1, heads, -1, 0);
  const window = integerAttribute(node, 'local_window_size');
  if (window > 0) {
    // A windowed cache may have dropped its start, so places in it are counted from its end.
    const own = step('Add', step('Sub', positions, step('ReduceMax', positions)), last);
    const places = step('Range', integer(0), shaped(held), integer(1));
    const isOutside = step('LessOrEqual', step('Add', places, integer(window)), shaped(own, -1, 1));
    const [hidden, seen] = [edit.constant('float32', HIDDEN_SCORE), edit.constant('float32', 0)];
    scores = step('Add', scores, step('Where', isOutside, hidden, seen));
  }
  const mixed = step('MatMul', shaped(step('Softmax', scores), 1, groups, -1, 0), values);
  const byToken = edit.transpose(shaped(mixed, 1, heads, -1, size), fresh(), [0, 2, 1, 3]);
  shaped(byToken, 1, -1, heads * size);
  return edit;
}
