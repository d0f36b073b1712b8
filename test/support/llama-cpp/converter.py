"""Writes a checkpoint as a float32 GGUF file, in the layout that llama.cpp expects of its family.

The names of keys and tensors are the `gguf` package's, so nothing here depends on Stagecoach's own
declarations. A family is a subclass in converters/, which is found by its `model_types`.
"""

import importlib
import json
import re
from pathlib import Path

import gguf
import numpy as np


def read_tensors(folder):
    for file in sorted(folder.glob("*.safetensors")):
        data = np.memmap(file, np.uint8, "r")
        start = 8 + int(data[:8].view("<u8")[0])
        for name, entry in json.loads(bytes(data[8:start])).items():
            if name == "__metadata__":
                continue
            raw = np.array(data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]])
            if entry["dtype"] != "U8":
                raw = gguf.dequantize(raw, gguf.GGMLQuantizationType[entry["dtype"]])
            yield name, raw.reshape(entry["shape"])


def regrouped(values, sizes, axis=0):
    """Sees an axis as `[a, b, c]`, and swaps a and b."""
    moved = np.moveaxis(values, axis, 0)
    return np.moveaxis(moved.reshape(*sizes, -1).swapaxes(0, 1).reshape(moved.shape), 0, axis)


class Converter:
    model_types = []
    arch = None
    #: Whether llama.cpp rotates neighbouring values of a head, and not its two halves.
    interleaves = False

    def __init__(self, folder):
        self.folder = folder
        outer = json.loads((folder / "config.json").read_text())
        self.config = config = outer | outer.get("text_config", {})
        self.layers = config["num_hidden_layers"]
        self.heads = config["num_attention_heads"]
        self.key_heads = config.get("num_key_value_heads", self.heads)
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        older = {key: config[key] for key in ["rope_theta", "partial_rotary_factor"] if key in config}
        self.rope = older | (config.get("rope_scaling") or config.get("rope_parameters") or {})
        self.rope_type = self.rope.get("rope_type", self.rope.get("type"))

    def settings(self):
        """The metadata, without the architecture's name. A whole number is written as one, and None not at all."""
        config, rope, keys = self.config, self.rope, gguf.Keys
        is_scaled = self.rope_type in ["linear", "yarn"]
        as_float = lambda name: float(rope[name]) if name in rope else None
        return {
            keys.LLM.BLOCK_COUNT: self.layers,
            keys.LLM.CONTEXT_LENGTH: config["max_position_embeddings"],
            keys.LLM.EMBEDDING_LENGTH: config["hidden_size"],
            keys.LLM.FEED_FORWARD_LENGTH: config.get("intermediate_size"),
            keys.LLM.EXPERT_COUNT: config.get("num_local_experts", config.get("num_experts")),
            keys.LLM.EXPERT_USED_COUNT: config.get("num_experts_per_tok"),
            keys.LLM.EXPERT_FEED_FORWARD_LENGTH: config.get("moe_intermediate_size"),
            keys.Attention.HEAD_COUNT: self.heads,
            keys.Attention.HEAD_COUNT_KV: self.key_heads,
            keys.Attention.KEY_LENGTH: config.get("head_dim"),
            keys.Attention.VALUE_LENGTH: config.get("head_dim"),
            keys.Attention.LAYERNORM_RMS_EPS: config.get("rms_norm_eps"),
            keys.Rope.FREQ_BASE: as_float("rope_theta"),
            keys.Rope.DIMENSION_COUNT: int(self.head_size * rope.get("partial_rotary_factor", 1)),
            keys.Rope.SCALING_TYPE: self.rope_type if is_scaled else None,
            keys.Rope.SCALING_FACTOR: as_float("factor") if is_scaled else None,
            keys.Rope.SCALING_ORIG_CTX_LEN: rope.get("original_max_position_embeddings") if is_scaled else None,
            keys.Rope.SCALING_YARN_BETA_FAST: as_float("beta_fast"),
            keys.Rope.SCALING_YARN_BETA_SLOW: as_float("beta_slow"),
        }

    def convert(self, name, values):
        """Yields what a tensor of the checkpoint becomes, under transformers' names or GGUF's."""
        if self.interleaves and re.search(r"self_attn\.[qk]_proj", name):
            heads = values.reshape(-1, self.head_size, *values.shape[1:])
            values = regrouped(heads, [2, self.head_size // 2], axis=1).reshape(values.shape)
        yield name, values

    def tensors(self):
        """All that the file holds. Override it to add tensors, or to join several."""
        for name, values in read_tensors(self.folder):
            if not re.search(r"visual|vision|audio|projector|^mtp\.", name):
                yield from self.convert(name.replace("language_model.", ""), values)

    def write_tokenizer(self, writer, pre):
        tokenizer = json.loads((self.folder / "tokenizer.json").read_text())
        types = gguf.TokenType
        rows = [(f"[PAD{id}]", types.UNUSED) for id in range(self.config["vocab_size"])]
        for token, id in tokenizer["model"]["vocab"].items():
            rows[id] = token, types.NORMAL
        for token in tokenizer["added_tokens"]:
            rows[token["id"]] = token["content"], types.CONTROL if token["special"] else types.USER_DEFINED
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_list([token for token, _ in rows])
        writer.add_token_types([kind for _, kind in rows])
        special = gguf.SpecialVocab(self.folder, load_merges=True)
        # llama.cpp demands merges, and the tiny tokenizers have none.
        special.merges = special.merges or ["no merge"]
        special.add_to_gguf(writer, quiet=True)

    def write(self, file, pre):
        arch = gguf.MODEL_ARCH_NAMES[self.arch]
        writer = gguf.GGUFWriter(file, arch)
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
        for key, value in self.settings().items():
            if value is not None:
                adders[type(value)](key.format(arch=arch), value)
        self.write_tokenizer(writer, pre)
        names = gguf.get_tensor_name_map(self.arch, self.layers)
        for name, values in self.tensors():
            stored = names.get_name(name, try_suffixes=[".weight", ".bias"]) or name
            writer.add_tensor(stored, np.ascontiguousarray(values, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def descendants(parent):
    return [found for child in parent.__subclasses__() for found in [child, *descendants(child)]]


def converter_for(folder):
    for module in (Path(__file__).parent / "converters").glob("*.py"):
        importlib.import_module(f"converters.{module.stem}")
    converters = {name: one for one in descendants(Converter) for name in vars(one).get("model_types", [])}
    return converters[json.loads((folder / "config.json").read_text())["model_type"]](folder)
