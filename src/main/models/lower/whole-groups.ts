import type { ModelProto } from 'onnx-buf';
import { dtypeOfOnnx } from '../../../shared/tensor.ts';
import { elementTypes } from '../cut/element-types.ts';
import { integerAttribute } from '../nodes.ts';
import { graphOf } from '../ports.ts';
import { constantsOf, replaceNodes } from './edit.ts';

/**
 * Lengthens the input of each `MatMulNBits` with zeros, to whole groups. With `inPairs`, a row's
 * 4-bit zero points also fill whole bytes, at the price of one more group of weights.
 */
export function wholeGroups(model: ModelProto, inPairs = false): ModelProto {
  const types = elementTypes(graphOf(model));
  const constants = constantsOf(graphOf(model));
  return replaceNodes(model, (node, edit) => {
    if (node.opType !== 'MatMulNBits') return false;
    const [input = '', levels = '', scales = '', ...rest] = node.input;
    const [zeroPoints = '', groupOrder] = rest;
    const [columns, groupSize] = [
      integerAttribute(node, 'K'),
      integerAttribute(node, 'block_size'),
    ];
    const groups = Math.ceil(columns / groupSize);
    const rankOf = (name: string): number | undefined => constants.get(name)?.dims.length;
    const sharesBytes =
      integerAttribute(node, 'bits') === 4 && dtypeOfOnnx(types.get(zeroPoints) ?? 0) === 'uint8';
    const canGrow = rankOf(levels) === 3 && rankOf(scales) === 2;
    const addsGroup = inPairs && sharesBytes && canGrow && groups > 1 && groups % 2 === 1;
    const missing = (groups + Number(addsGroup)) * groupSize - columns;
    const dtype = dtypeOfOnnx(types.get(input) ?? 0);
    if (!dtype || groupOrder || !(missing > 0 && missing <= columns)) return false;

    // Pad would need the input's rank, which a graph need not declare.
    const longer = `${input}/plus ${missing}`;
    const some = edit.slice(input, `${longer}/some`, -1, [0, missing]);
    const zeros = edit.node('Mul', [some, edit.constant(dtype, 0)], `${longer}/zeros`);
    edit.node('Concat', [input, zeros], longer, { axis: -1n });
    const grown = (name: string, pads: number[]): string =>
      addsGroup ? edit.node('Pad', [name, edit.constant('int64', pads)], `${name}/paired`) : name;
    edit.keep({
      ...node,
      input: [longer, grown(levels, [0, 0, 0, 0, 1, 0]), grown(scales, [0, 0, 0, 1]), ...rest],
      attribute: node.attribute.map((attribute) =>
        attribute.name === 'K' ? { ...attribute, i: BigInt(columns + missing) } : attribute,
      ),
    });
    return true;
  });
}
