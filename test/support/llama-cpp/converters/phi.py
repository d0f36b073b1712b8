import math

import gguf
import numpy as np
from converter import Converter


class Phi3(Converter):
    model_types = ["phi3"]
    arch = gguf.MODEL_ARCH.PHI3

    def settings(self):
        config, keys = self.config, gguf.Keys
        trained = config.get("original_max_position_embeddings", 4096)
        growth = math.log(config["max_position_embeddings"] / trained, trained)
        return super().settings() | {
            keys.Rope.SCALING_ORIG_CTX_LEN: trained,
            keys.Rope.SCALING_ATTN_FACTOR: math.sqrt(1 + growth) if "long_factor" in self.rope else None,
            keys.Attention.SLIDING_WINDOW: config.get("sliding_window") or 0,
        }

    def tensors(self):
        for kind in ["long", "short"]:
            if f"{kind}_factor" in self.rope:
                yield f"rope_factors_{kind}.weight", np.array(self.rope[f"{kind}_factor"])
        yield from super().tensors()
