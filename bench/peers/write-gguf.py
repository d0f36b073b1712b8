"""Writes a bfloat16 Llama checkpoint as a BF16 GGUF file: write-gguf.py CHECKPOINT FILE.

Its tokens are placeholders, since the benchmark speaks in ids.
"""

import json
import pathlib
import sys

import gguf
import torch
from safetensors import safe_open

checkpoint = pathlib.Path(sys.argv[1])
config = json.loads((checkpoint / "config.json").read_text())
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

writer = gguf.GGUFWriter(sys.argv[2], "llama")
writer.add_vocab_size(config["vocab_size"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])
writer.add_rope_dimension_count(config["hidden_size"] // heads["q_proj"])
writer.add_tokenizer_model("llama")
tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
writer.add_token_list(tokens + [f"t{token}" for token in range(len(tokens), config["vocab_size"])])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
with safe_open(checkpoint / "model.safetensors", "pt") as tensors:
    for name in tensors.keys():
        weight = tensors.get_tensor(name)
        if count := heads.get(name.split(".")[-2]):
            # A checkpoint rotates a head's two halves against each other, llama.cpp its neighbouring rows.
            halves = weight.reshape(count, 2, -1, weight.shape[1])
            weight = halves.transpose(1, 2).reshape(weight.shape)
        stored = names.get_name(name, try_suffixes=[".weight"])
        if weight.dim() == 1:
            writer.add_tensor(stored, weight.float().numpy())
        else:
            assert weight.dtype == torch.bfloat16
            bits = weight.view(torch.int16).numpy()
            writer.add_tensor(stored, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
