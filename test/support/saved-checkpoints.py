"""Saves tiny checkpoints with drawn configs, and prints what transformers generates from each folder.

Usage: saved-checkpoints.py FOLDER SEED COUNT. It runs under transformers 4 and 5.
"""
import json
import random
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

root, seed, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
draw = random.Random(seed)
torch.manual_seed(seed)

FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
IS_VERSION_4 = transformers.__version__.startswith("4.")
if not IS_VERSION_4:
    FAMILIES += ["qwen3_5_text", "qwen3_5", "lfm2", "lfm2"]
    FAMILIES += ["qwen3_moe", "qwen3_5_moe_text", "qwen3_5_moe", "gpt_oss", "phi3", "smollm3", "granite", "granitemoe", "granitemoeshared", "granitemoehybrid"]
NESTED = ["qwen3_5", "qwen3_5_moe"]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
TOKENS = 12


def draw_config(family, tied):
    settings = {
        "rope_theta": draw.choice([100.0, 10000.0]),
        "rope_scaling": draw.choice([None, {"rope_type": "linear", "factor": 2.0}, dict(LLAMA3), dict(YARN)]),
        "num_key_value_heads": draw.choice([1, 2, 4]),
        "head_dim": draw.choice([8, 16]),
        "rms_norm_eps": draw.choice([1e-6, 1e-2]),
    }
    if family in ("llama", "qwen3"):
        settings["attention_bias"] = draw.random() < 0.5
    if family == "llama":
        settings["mlp_bias"] = draw.random() < 0.5
    if family == "mistral":
        settings["sliding_window"] = draw.choice([None, 6])
    if family in ("qwen2", "qwen3"):
        settings |= {"use_sliding_window": draw.random() < 0.5, "sliding_window": 6, "max_window_layers": 1}
    if family.startswith("qwen3_5"):
        settings |= {
            "layer_types": draw.sample(["linear_attention", "full_attention"], 2),
            "attention_bias": draw.random() < 0.5,
            "head_dim": draw.choice([16, 32]),
            "partial_rotary_factor": draw.choice([0.25, 0.5, 1.0]),
            "linear_conv_kernel_dim": draw.choice([2, 4]),
            "linear_num_key_heads": draw.choice([1, 2]),
            "linear_num_value_heads": draw.choice([2, 4]),
            "linear_key_head_dim": draw.choice([8, 16]),
            "linear_value_head_dim": draw.choice([8, 16]),
        }
    if family == "lfm2":
        settings |= {
            "norm_eps": settings.pop("rms_norm_eps"),
            "full_attn_idxs": [draw.randrange(2)],
            "conv_bias": draw.random() < 0.5,
            "conv_L_cache": draw.choice([2, 3]),
            "block_auto_adjust_ff_dim": draw.random() < 0.7,
            "block_ffn_dim_multiplier": draw.choice([1.0, 1.3]),
            "block_multiple_of": 16,
        }
    if "moe" in family or family == "gpt_oss":
        count = "num_experts" if family.startswith("qwen") else "num_local_experts"
        settings |= {count: draw.choice([3, 11]), "num_experts_per_tok": draw.choice([1, 3])}
    if family == "qwen3_moe":
        settings |= {"moe_intermediate_size": 24, "norm_topk_prob": draw.random() < 0.5, "decoder_sparse_step": draw.choice([1, 2])}
    if family.startswith("qwen3_5_moe"):
        settings |= {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40}
    if family == "gpt_oss":
        settings["sliding_window"] = 6
    if family == "phi3":
        # The answers pass the trained length.
        share = draw.choice([0.5, 1.0])
        factors = {name: [draw.uniform(1, 4) for _ in range(int(4 * share))] for name in ["short_factor", "long_factor"]}
        settings |= {"head_dim": 8, "partial_rotary_factor": share, "original_max_position_embeddings": 25, "pad_token_id": None}
        settings |= {"rope_scaling": {"rope_type": "longrope", **factors}, "sliding_window": draw.choice([None, 6])}
    if family == "smollm3":
        settings |= {"no_rope_layer_interval": draw.choice([1, 2]), "pad_token_id": None}
    if family.startswith("granite"):
        names = ["embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"]
        settings |= {name: draw.choice([0.25, 2.0]) for name in names}
    if family in ("granitemoeshared", "granitemoehybrid"):
        settings["shared_intermediate_size"] = 40
    if family == "granitemoehybrid":
        settings |= {"layer_types": ["attention"] * 2, "mamba_n_heads": 4, "position_embedding_type": draw.choice(["rope", "nope"])}
    config = AutoConfig.for_model(
        f"{family}_text" if family in NESTED else family, vocab_size=260, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
        max_position_embeddings=128, tie_word_embeddings=tied, bos_token_id=None, eos_token_id=None, **settings,
    )
    if family not in NESTED:
        return config
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
    return AutoConfig.for_model(family, text_config=config.to_dict(), vision_config=vision, tie_word_embeddings=tied)


def save(config, folder, **options):
    has_vision = config.model_type in NESTED
    model = (transformers.AutoModelForImageTextToText if has_vision else AutoModelForCausalLM).from_config(config)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.3)
    model.generation_config.repetition_penalty = draw.choice([1.0, 1.5])
    # Version 5 saves experts as they were published, or as it holds them.
    if not IS_VERSION_4:
        options["save_original_format"] = draw.random() < 0.6
    model.to(draw.choice([torch.float32, torch.bfloat16, torch.float16])).save_pretrained(folder, **options)


def whole(config, folder):
    save(config, folder)


def sharded(config, folder):
    save(config, folder, max_shard_size="20KB")


def whole_over_shards(config, folder):
    sharded(config, folder)
    whole(config, folder)


def shards_over_whole(config, folder):
    whole(config, folder)
    sharded(config, folder)


def beside_a_variant(config, folder):
    save(config, folder, variant="fp16")
    sharded(config, folder)


def embedding_in(weights):
    return next(name for name in weights if name.endswith("embed_tokens.weight"))


def tied_under_both_names(config, folder):
    whole(config, folder)
    weights = load_file(file := folder / "model.safetensors")
    weights["lm_head.weight"] = weights[embedding_in(weights)].clone()
    save_file(weights, file, {"format": "pt"})


def tied_as_head(config, folder):
    whole(config, folder)
    weights = load_file(file := folder / "model.safetensors")
    weights["lm_head.weight"] = weights.pop(embedding_in(weights))
    save_file(weights, file, {"format": "pt"})


SAVES = [whole, sharded, whole_over_shards, shards_over_whole, beside_a_variant, tied_under_both_names]
# Version 4 can't load this one.
if not IS_VERSION_4:
    SAVES.append(tied_as_head)


def clear_answer(model):
    """A prompt whose best token leads at every step by more than rounding could change."""
    for _ in range(100):
        prompt = torch.tensor([[draw.randrange(256) for _ in range(20)]])
        result = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=TOKENS, output_scores=True, return_dict_in_generate=True
        )
        best = torch.cat(result.scores).topk(2).values
        if (best[:, 0] - best[:, 1]).min() > 0.01:
            return {"prompt": prompt[0].tolist(), "tokens": result.sequences[0, -TOKENS:].tolist()}
    raise RuntimeError("no prompt has a clear answer")


cases = []
for index in range(count):
    family, how = FAMILIES[index % len(FAMILIES)], SAVES[index % len(SAVES)]
    folder = root / f"{family}-{how.__name__}-{index}"
    how(draw_config(family, how.__name__.startswith("tied") or draw.random() < 0.5), folder)
    cases.append({"folder": str(folder), **clear_answer(AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32))})
print(json.dumps(cases))
