import type { ModelProto } from 'onnx-buf';
import { StagecoachError } from '../../../shared/errors.ts';
import { describeTensor } from '../../../shared/tensor.ts';
import { declare, elementTypeOf, graphOf, infoOf, portsOfGraph } from '../ports.ts';

export type Shapes = Record<string, number[]>;

/** The shape of each input that a request must bring, or null if one of them stays free. */
export function shapesOf(model: ModelProto): Shapes | null {
  const required = portsOfGraph(model).inputs.filter(({ optional }) => !optional);
  const fixed = required.flatMap(({ name, shape }) =>
    shape?.every((size) => typeof size === 'number') ? [[name, shape] as const] : [],
  );
  return fixed.length === required.length ? Object.fromEntries(fixed) : null;
}

/** Declares the inputs' shapes. The runtime infers the rest from them. */
export function fixShapes(model: ModelProto, shapes: Shapes): ModelProto {
  const graph = graphOf(model);
  const given = new Map(Object.entries(shapes));
  const input = graph.input.map((value) => {
    const shape = given.get(value.name);
    const elementType = elementTypeOf(value);
    if (!shape || !elementType) return value;
    const info = infoOf(value);
    const declared = info.shape ?? shape;
    const fits = declared.every((size, axis) => typeof size !== 'number' || size === shape[axis]);
    if (fits && declared.length === shape.length) return declare(value.name, elementType, shape);
    throw new StagecoachError(
      'invalid_request',
      `The input "${value.name}" is ${describeTensor(info)}, so it can't have the shape [${shape.join(', ')}].`,
      'Give it a shape that the graph takes.',
    );
  });
  return { ...model, graph: { ...graph, input } };
}
