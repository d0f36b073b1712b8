import type { GraphProto, NodeProto } from 'onnx-buf';
import { elementCount } from '../../../shared/tensor.ts';
import { attributeNamed } from '../nodes.ts';
import { infoOf } from '../ports.ts';
import { writesOf } from './flow.ts';

/** What a picture's free height or width is taken to be. Any other free size counts as 1. */
const PICTURE_SIDE = 224;

/** A tensor's size: its number of channels, times its number of places, such as pixels or tokens. */
interface Extent {
  readonly channels: number;
  readonly places: number;
}

const elementsOf = ({ channels, places }: Extent): number => channels * places;

/**
 * A rough count of each tensor's elements, to compare cuts by. Most exporters declare no inner
 * shapes. The sizes then follow from weights and strides, and any other operator is taken to keep the size
 * of its largest input.
 */
export function tensorSizes(graph: GraphProto): Map<string, number> {
  const extents = new Map<string, Extent>();
  for (const { name, shape } of [...graph.valueInfo, ...graph.input, ...graph.output].map(infoOf)) {
    if (!shape) continue;
    const isPicture = shape.length >= 4;
    const sizes = shape.map((size, axis) =>
      typeof size === 'number' ? size : isPicture && axis >= 2 ? PICTURE_SIDE : 1,
    );
    const [channels = 1] = sizes.splice(isPicture ? 1 : -1, 1);
    extents.set(name, { channels, places: elementCount(sizes) });
  }
  const weights = new Map(graph.initializer.map(({ name, dims }) => [name, dims.map(Number)]));
  for (const node of graph.node) {
    const inputs = node.input.flatMap((name) =>
      weights.has(name) ? [] : (extents.get(name) ?? []),
    );
    const [largest = { channels: 1, places: 1 }] = inputs.sort(
      (a, b) => elementsOf(b) - elementsOf(a),
    );
    const extent = extentAfter(node, largest, weights);
    for (const name of writesOf(node)) {
      if (!extents.has(name)) extents.set(name, extent);
    }
  }
  return new Map([...extents].map(([name, extent]) => [name, Math.ceil(elementsOf(extent))]));
}

function extentAfter(
  node: NodeProto,
  input: Extent,
  weights: ReadonlyMap<string, number[]>,
): Extent {
  const { opType } = node;
  const [first, second] = node.input.map((name) => weights.get(name));
  const stride = elementCount(attributeNamed(node, 'strides')?.ints.map(Number) ?? []);
  const withChannels = (channels: number | bigint | undefined, places = input.places): Extent => ({
    channels: Number(channels ?? input.channels),
    places,
  });
  if (opType === 'Shape' || opType === 'Size') return withChannels(1, 1);
  if (opType.startsWith('Global')) return withChannels(undefined, 1);
  // A table gives a row for each index, and a list one value.
  if (opType === 'Gather' && first)
    return withChannels(first.length > 1 ? first.at(-1) : 1, elementsOf(input));
  if (opType === 'Gemm') return withChannels(second?.at(attributeNamed(node, 'transB')?.i ? 0 : 1));
  if (opType.includes('MatMul')) {
    const rows = second?.at(attributeNamed(node, 'transB')?.i ? -2 : -1);
    return withChannels(attributeNamed(node, 'N')?.i ?? rows);
  }
  if (opType === 'ConvTranspose') return withChannels(second?.[1], input.places * stride);
  return withChannels(opType.includes('Conv') ? second?.[0] : undefined, input.places / stride);
}
