import gguf
import numpy as np
from converter import Converter, regrouped


class Qwen2(Converter):
    model_types = ["qwen2"]
    arch = gguf.MODEL_ARCH.QWEN2


class Qwen3(Converter):
    model_types = ["qwen3"]
    arch = gguf.MODEL_ARCH.QWEN3


class Qwen3_5(Converter):
    model_types = ["qwen3_5", "qwen3_5_text"]
    arch = gguf.MODEL_ARCH.QWEN35

    def settings(self):
        config, keys = self.config, gguf.Keys
        interval = config.get("full_attention_interval") or config["layer_types"].index("full_attention") + 1
        return super().settings() | {
            keys.LLM.FULL_ATTENTION_INTERVAL: interval,
            keys.Rope.DIMENSION_COUNT: int(self.head_size * self.rope.get("partial_rotary_factor", 0.25)),
            keys.Rope.DIMENSION_SECTIONS: [*self.rope["mrope_section"], 0],
            keys.SSM.CONV_KERNEL: config["linear_conv_kernel_dim"],
            keys.SSM.STATE_SIZE: config["linear_key_head_dim"],
            keys.SSM.GROUP_COUNT: config["linear_num_key_heads"],
            keys.SSM.TIME_STEP_RANK: config["linear_num_value_heads"],
            keys.SSM.INNER_SIZE: config["linear_num_value_heads"] * config["linear_value_head_dim"],
        }

    def convert(self, name, values):
        key_heads, heads = self.config["linear_num_key_heads"], self.config["linear_num_value_heads"]
        tiled = lambda part, axis=0: regrouped(part, [key_heads, heads // key_heads], axis)
        part = name.partition("linear_attn.")[2].removesuffix(".weight")
        if part in ["in_proj_qkv", "conv1d"]:
            keys, rest = np.split(values.squeeze(), [2 * key_heads * self.config["linear_key_head_dim"]])
            values = np.concatenate([keys, tiled(rest)])
        elif part == "out_proj":
            values = tiled(values, axis=1)
        elif part == "A_log":
            values = -np.exp(tiled(values))
        elif part not in ["", "norm"]:
            values = tiled(values)
        elif part == "" and name.endswith("norm.weight"):
            values = values + 1
        yield name.replace("dt_bias", "dt_proj.bias"), values


class FusedExperts:
    """Cuts a stack that has each expert's gate above its up."""

    def convert(self, name, values):
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(["gate", "up"], np.split(values, 2, axis=1)):
                yield name.replace("gate_up", part) + ".weight", half
        elif name.endswith("experts.down_proj"):
            yield name + ".weight", values
        else:
            yield from super().convert(name, values)


class Qwen3Moe(FusedExperts, Converter):
    model_types = ["qwen3_moe"]
    arch = gguf.MODEL_ARCH.QWEN3MOE


class Qwen3_5Moe(FusedExperts, Qwen3_5):
    model_types = ["qwen3_5_moe"]
    arch = gguf.MODEL_ARCH.QWEN35MOE

    def settings(self):
        shared = self.config["shared_expert_intermediate_size"]
        return super().settings() | {gguf.Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: shared}
