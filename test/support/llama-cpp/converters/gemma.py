import gguf
import numpy as np
from converter import Converter


class Gemma3(Converter):
    model_types = ["gemma3", "gemma3_text"]
    arch = gguf.MODEL_ARCH.GEMMA3

    def settings(self):
        config, keys = self.config, gguf.Keys
        return super().settings() | {
            keys.Attention.SLIDING_WINDOW: config["sliding_window"],
            keys.Attention.SLIDING_WINDOW_PATTERN: config["sliding_window_pattern"],
            keys.Rope.FREQ_BASE_SWA: float(config["rope_local_base_freq"]),
            keys.Rope.DIMENSION_COUNT: None,
        }

    def convert(self, name, values):
        yield name, values + 1 if name.endswith("norm.weight") else values


class Gemma4(Converter):
    """For checkpoints with the usual rotations."""

    model_types = ["gemma4", "gemma4_text"]
    arch = gguf.MODEL_ARCH.GEMMA4

    def settings(self):
        config, keys = self.config, gguf.Keys
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        sharing = config.get("num_kv_shared_layers", 0)
        wide = sharing if config.get("use_double_wide_mlp") else 0
        width, full_size = config["intermediate_size"], config["global_head_dim"]
        full_heads = config.get("num_global_key_value_heads", self.key_heads)
        return super().settings() | {
            keys.LLM.FEED_FORWARD_LENGTH: [width] * (self.layers - wide) + [2 * width] * wide,
            keys.LLM.EXPERT_USED_COUNT: config.get("top_k_experts"),
            keys.LLM.EMBD_LENGTH_PER_LAYER_INP: config["hidden_size_per_layer_input"],
            keys.LLM.FINAL_LOGIT_SOFTCAPPING: config["final_logit_softcapping"],
            keys.Attention.HEAD_COUNT_KV: [self.key_heads if one else full_heads for one in slides],
            keys.Attention.KEY_LENGTH: full_size,
            keys.Attention.VALUE_LENGTH: full_size,
            keys.Attention.KEY_LENGTH_SWA: self.head_size,
            keys.Attention.VALUE_LENGTH_SWA: self.head_size,
            keys.Attention.SLIDING_WINDOW: config["sliding_window"],
            keys.Attention.SLIDING_WINDOW_PATTERN: slides,
            keys.Attention.SHARED_KV_LAYERS: sharing,
            keys.Rope.FREQ_BASE: 1e6,
            keys.Rope.FREQ_BASE_SWA: 1e4,
            keys.Rope.DIMENSION_COUNT: full_size,
            keys.Rope.DIMENSION_COUNT_SWA: self.head_size,
        }

    def convert(self, name, values):
        layer = name.removeprefix("model.layers.").partition(".")[0]
        if name.endswith("router.scale"):
            name = f"blk.{layer}.ffn_gate_inp.scale"
        elif name.endswith("per_expert_scale"):
            name = f"blk.{layer}.ffn_down_exps.scale"
        elif not name.endswith(".weight"):
            name += ".weight"
        yield name, values

    def tensors(self):
        pairs = self.config["global_head_dim"] // 2
        yield "rope_freqs.weight", np.where(np.arange(pairs) < pairs // 4, 1, 1e30)
        yield from super().tensors()
