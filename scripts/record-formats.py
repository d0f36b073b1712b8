"""Records how the gguf package reads random blocks of each weight format.

Usage: python scripts/record-formats.py > test/fixtures/weight-formats.json
"""

import base64
import hashlib
import json

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

TYPES = "F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()
WEIGHTS = 768

random = np.random.default_rng(1)


def usual_block(kind):
    """Random bytes, drawn again until the weights have about the size of a model's."""
    while True:
        block = random.integers(0, 256, GGML_QUANT_SIZES[kind][1], dtype=np.uint8)
        with np.errstate(all="ignore"):
            if 0.02 < np.abs(quants.dequantize(block, kind)).max() < 0.3:
                return block


def record(kind):
    blocks = np.concatenate([usual_block(kind) for _ in range(WEIGHTS // GGML_QUANT_SIZES[kind][0])])
    # Adding 0 drops the sign of a zero.
    floats = quants.dequantize(blocks, kind) + np.float32(0)
    return {
        "blocks": base64.b64encode(blocks).decode(),
        "floats": hashlib.sha256(floats.astype("<f4")).hexdigest(),
    }


print(json.dumps({name: record(GGMLQuantizationType[name]) for name in TYPES}, indent=2))
