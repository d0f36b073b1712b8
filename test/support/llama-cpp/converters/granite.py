import re

import gguf
import numpy as np
from converter import Converter


class Granite(Converter):
    model_types = ["granite", "granitemoe", "granitemoehybrid"]
    interleaves = True

    @property
    def arch(self):
        return gguf.MODEL_ARCH.GRANITE_MOE if self.config.get("num_local_experts") else gguf.MODEL_ARCH.GRANITE

    def settings(self):
        config, keys = self.config, gguf.Keys
        settings = super().settings() | {
            keys.Attention.SCALE: float(config["attention_multiplier"]),
            keys.LLM.EMBEDDING_SCALE: float(config["embedding_multiplier"]),
            keys.LLM.RESIDUAL_SCALE: float(config["residual_multiplier"]),
            keys.LLM.LOGIT_SCALE: float(config["logits_scaling"]),
        }
        if config["model_type"] != "granitemoehybrid":
            return settings
        shared = config["shared_intermediate_size"]
        return settings | {
            keys.LLM.FEED_FORWARD_LENGTH: config["intermediate_size"] if config["num_local_experts"] else shared,
            keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: shared,
            keys.Attention.HEAD_COUNT_KV: [self.key_heads] * self.layers,
            keys.Rope.SCALING_FINETUNED: True,
            keys.SSM.CONV_KERNEL: 4,
            keys.SSM.STATE_SIZE: 256,
            keys.SSM.GROUP_COUNT: 1,
            keys.SSM.INNER_SIZE: 2 * config["hidden_size"],
            keys.SSM.TIME_STEP_RANK: config["mamba_n_heads"],
        }

    def convert(self, name, values):
        found = re.search(r"(\d+)\.(\w+)\.(input|output)_linear", name)
        if not found:
            yield from super().convert(name, values)
            return
        layer, module, side = found.groups()
        kind = "_exps" if module == "block_sparse_moe" else "_shexp" if self.config["num_local_experts"] else ""
        parts = ["gate", "up"] if side == "input" else ["down"]
        for part, rows in zip(parts, np.split(values, len(parts), axis=-2)):
            yield f"blk.{layer}.ffn_{part}{kind}.weight", rows
