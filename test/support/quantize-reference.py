"""Quantises a graph with ONNX Runtime's own tool, as the makers' recipes do.

Arguments: the graph, a .npy that stacks examples, 8 or 16 for the activations, and the file to write.
Like Stagecoach, it keeps every fourth example for the check. It prints the error on those.
"""

import sys

import numpy as np
import onnxruntime as ort
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

source, stack, bits, target = sys.argv[1:]
original = ort.InferenceSession(source)
examples = [{original.get_inputs()[0].name: row[None]} for row in np.load(stack)]


class Reader(CalibrationDataReader):
    left = (example for index, example in enumerate(examples) if index % 4 != 3)

    def get_next(self):
        return next(self.left, None)


activations = QuantType.QUInt8 if bits == "8" else QuantType.QUInt16
quantize(source, target, get_qnn_qdq_config(source, Reader(), activation_type=activations))
right, rounded = (
    np.stack([session.run(None, example)[0] for example in examples[3::4]])
    for session in (original, ort.InferenceSession(target))
)
print(np.sqrt(np.mean((rounded - right) ** 2)) / right.std())
