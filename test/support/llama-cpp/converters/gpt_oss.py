import gguf
import numpy as np
from converter import Converter, read_tensors

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class GptOss(Converter):
    """It takes a checkpoint in MXFP4."""

    model_types = ["gpt_oss"]
    arch = gguf.MODEL_ARCH.GPT_OSS

    def settings(self):
        return super().settings() | {
            gguf.Keys.Attention.SLIDING_WINDOW: self.config["sliding_window"],
            gguf.Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: self.config["intermediate_size"],
        }

    def tensors(self):
        stored = dict(read_tensors(self.folder))
        for name, values in stored.items():
            if name.endswith("_scales"):
                continue
            if name.endswith("_blocks"):
                levels = np.stack([values & 15, values >> 4], axis=-1).reshape(*values.shape[:-1], 32)
                scales = 2.0 ** (stored[name.replace("_blocks", "_scales")].astype(int) - 127)
                values = (np.concatenate([FP4, -FP4])[levels] * scales[..., None]).reshape(*values.shape[:2], -1)
            name = name.replace("_blocks", ".weight").replace("_proj_bias", "_proj.bias").replace("sinks", "sinks.weight")
            name = name.replace("model.layers", "blk").replace("post_attention_layernorm", "post_attention_norm") if "post_" in name else name
            if "gate_up" in name:
                yield name.replace("gate_up", "gate"), values[:, ::2]
                yield name.replace("gate_up", "up"), values[:, 1::2]
            else:
                yield name, values
