import type { ModelProto, NodeProto } from 'onnx-buf';
import { attributeNamed } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { constantsOf, numbersIn, replaceNodes } from './edit.ts';

function withoutAttribute(
  model: ModelProto,
  name: string,
  applies: (node: NodeProto) => boolean,
): ModelProto {
  return replaceNodes(model, (node, edit) => {
    if (!attributeNamed(node, name)?.i || !applies(node)) return false;
    edit.keep({ ...node, attribute: node.attribute.filter((other) => other.name !== name) });
    return true;
  });
}

/** At `accuracy_level` 4 a provider may round activations to int8, each in its own way. */
export function exactActivations(model: ModelProto): ModelProto {
  return withoutAttribute(model, 'accuracy_level', ({ opType }) => opType === 'MatMulNBits');
}

/**
 * With `allowzero`, which PyTorch's exporter sets, DirectML takes a size of -1 literally.
 * The attribute matters only to a shape that holds a 0.
 */
export function withoutAllowZero(model: ModelProto): ModelProto {
  const constants = constantsOf(graphOf(model));
  return withoutAttribute(
    model,
    'allowzero',
    ({ opType, input }) =>
      opType === 'Reshape' && !numbersIn(constants.get(input[1] ?? ''))?.includes(0),
  );
}
