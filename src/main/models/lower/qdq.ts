import type { ModelProto } from 'onnx-buf';
import { StagecoachError } from '../../../shared/errors.ts';
import { nodesIn } from '../../../shared/onnx/walk.ts';

/** Whether activations are quantised by pairs of nodes, or the graph is compiled already. */
export function hasFinalForm(model: ModelProto): boolean {
  const nodes = nodesIn(model);
  const quantised = new Set(
    nodes.flatMap(({ opType, output }) => (opType === 'QuantizeLinear' ? output : [])),
  );
  return nodes.some(
    ({ opType, input }) =>
      opType === 'EPContext' || (opType === 'DequantizeLinear' && quantised.has(input[0] ?? '')),
  );
}

export function needsQdq(isLanguageModel: boolean): StagecoachError {
  return new StagecoachError(
    'weight_format_unsupported',
    'This NPU takes only quantised graphs in the QDQ form, and this graph is not one.',
    `Quantise ${isLanguageModel ? 'a float32 ONNX export of it' : 'it'} at opset 21, with 16-bit ` +
      'activations and 8-bit weights, and add the result. In Python, with onnxruntime.quantization: ' +
      'quantize_static("model.onnx", "model.qdq.onnx", reader, quant_format=QuantFormat.QDQ, ' +
      'activation_type=QuantType.QUInt16, weight_type=QuantType.QUInt8), where reader is a ' +
      'CalibrationDataReader that gives about 100 real inputs.',
  );
}
