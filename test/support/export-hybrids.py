"""Exports a tiny random LFM2 and Qwen3.5 in several ways, and records what transformers generates.

Usage: export-hybrids.py FOLDER PACKAGES TOKENIZER. It runs under transformers 5. The folder PACKAGES
holds those of hybrid-requirements.txt, and TOKENIZER the files of a tokenizer.
"""
import json
import runpy
import shutil
import sys
from pathlib import Path

root, packages, tokenizer = map(Path, sys.argv[1:])
builder = packages / "onnxruntime_genai/models"
sys.path[:0] = [str(packages), str(builder)]

import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5

SIZES = dict(
    vocab_size=260, hidden_size=64, intermediate_size=128, num_hidden_layers=3, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=512, bos_token_id=256, eos_token_id=257, pad_token_id=257,
)
# More than one chunk of prefill.
PROMPT_TOKENS, ANSWER_TOKENS, MIN_LEAD = 270, 12, 0.02


def lfm2():
    layers = ["conv", "full_attention", "conv"]
    config = transformers.Lfm2Config(**SIZES, layer_types=layers, block_auto_adjust_ff_dim=False)
    return transformers.Lfm2ForCausalLM(config)


def qwen():
    text = dict(
        **SIZES, head_dim=32, layer_types=["linear_attention", "full_attention", "linear_attention"],
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=16,
        rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[3, 3, 2]),
    )
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=1, out_hidden_size=64)
    return transformers.Qwen3_5ForConditionalGeneration(transformers.Qwen3_5Config(text_config=text, vision_config=vision))


def clear_answer(model):
    """A prompt and its greedy answer, in which the best token always has a clear lead."""
    while True:
        ids = torch.randint(256, (1, PROMPT_TOKENS))
        for _ in range(ANSWER_TOKENS):
            best = model(input_ids=ids, use_cache=False).logits[0, -1].topk(2)
            if best.values[0] - best.values[1] < MIN_LEAD:
                break
            ids = torch.cat([ids, best.indices[None, :1]], 1)
        else:
            return {"prompt": ids[0, :PROMPT_TOKENS].tolist(), "answer": ids[0, PROMPT_TOKENS:].tolist()}


def build_with_genai(checkpoint, folder, *options):
    sys.argv = ["builder", "-i", str(checkpoint), "-o", str(folder), "-c", str(root / "cache"), *options]
    runpy.run_path(str(builder / "builder.py"), run_name="__main__")


class PortCache(transformers.DynamicCache):
    """A cache that reads the graph's inputs and collects its outputs, and changes no tensor in place."""

    def __init__(self, config, past):
        super().__init__(config=config)
        self.past, self.present = past, {}
        for layer, kind in enumerate(config.layer_types):
            if kind == "full_attention":
                held = self.layers[layer]
                held.keys, held.values = (past[f"past_key_values.{layer}.{side}"] for side in ("key", "value"))
                held.is_initialized = True

    def update(self, keys, values, layer, *arguments, **options):
        both = super().update(keys, values, layer, *arguments, **options)
        self.present |= {f"past_key_values.{layer}.key": both[0], f"past_key_values.{layer}.value": both[1]}
        return both

    def get_conv_state(self, layer, state_idx=0):
        return self.past[f"past_conv.{layer}"]

    def update_conv_state(self, fresh, layer, state_idx=0, conv_kernel_size=None):
        longer = torch.cat([self.get_conv_state(layer), fresh], -1)
        self.present[f"past_conv.{layer}"] = longer[..., -conv_kernel_size:]
        return longer

    def get_recurrent_state(self, layer, state_idx=0):
        return self.past[f"past_recurrent.{layer}"]

    def update_recurrent_state(self, state, layer):
        self.present[f"past_recurrent.{layer}"] = state


@torch.jit.script
def delta_loop(query, key, value, decay, beta, state):
    """Scripted, so that it becomes a Loop over the tokens. Tracing would fix their number."""
    results = value[:, :0]
    for token in range(query.size(1)):
        column = key[:, token].unsqueeze(3)
        state = state * decay[:, token].exp().unsqueeze(2).unsqueeze(3)
        change = (value[:, token] - (state * column).sum(2)) * beta[:, token].unsqueeze(2)
        state = state + column * change.unsqueeze(2)
        results = torch.cat([results, (state * query[:, token].unsqueeze(3)).sum(2).unsqueeze(1)], 1)
    return results, state


def delta_rule(query, key, value, g, beta, initial_state, **_):
    query, key = (modeling_qwen3_5.l2norm(heads[:, :, [0, 0, 1, 1]]) for heads in (query, key))
    return delta_loop(query / 16**0.5, key, value, g, beta, initial_state)


def trace(model, decoder, inputs, state_shapes, file):
    """Exports transformers' own modules, with the names that transformers.js gives the state."""
    past = {f"past_key_values.1.{side}": torch.zeros(2, 2, 3, decoder.layers[1].self_attn.head_dim) for side in ("key", "value")}
    past |= {f"past_{kind}.{layer}": torch.zeros(2, *shape) for kind, shape in state_shapes.items() for layer in (0, 2)}
    inputs = {**inputs, "attention_mask": torch.ones(2, 8, dtype=torch.long)}

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            given = dict(zip([*inputs, *past], tensors))
            cache = PortCache(decoder.config, given)
            kept = given.get("num_logits_to_keep")
            hidden = decoder(**{name: given[name] for name in inputs if name != "num_logits_to_keep"}, cache=cache)[0]
            return model.lm_head(hidden if kept is None else hidden[:, -kept:]), *(cache.present[name] for name in past)

    steps = {0: "batch_size", 1: "sequence_length"}
    axes = {"input_ids": steps, "inputs_embeds": steps, "logits": steps, "attention_mask": {0: "batch_size", 1: "total"}}
    axes["position_ids"] = {axis + inputs["position_ids"].dim() - 2: name for axis, name in steps.items()}
    axes |= {name: {0: "batch_size", **({2: "past"} if "key_values" in name else {})} for name in past}
    presents = [name.replace("past_key_values", "past").replace("past", "present") for name in past]
    torch.onnx.export(
        Step().eval(), (*inputs.values(), *past.values()), file, input_names=[*inputs, *past],
        output_names=["logits", *presents], dynamic_axes=axes, opset_version=18, dynamo=False,
    )


def trace_lfm2(model, graphs):
    inputs = {"input_ids": torch.ones(2, 5, dtype=torch.long), "position_ids": torch.arange(3, 8).expand(2, 5)}
    trace(model, model.model, inputs, {"conv": (64, 3)}, graphs / "model.onnx")


def trace_qwen(model, graphs):
    """In three graphs, as onnx-community publishes a model that also sees pictures."""
    modeling_qwen3_5.torch_chunk_gated_delta_rule = delta_rule
    # The layer splits off the tokens whose states are to be recorded. There are none, and the exporter fails on that.
    torch.tensor_split = lambda tensor, _, dim: (tensor, None)
    decoder = model.model.language_model
    inputs = {
        "inputs_embeds": torch.ones(2, 5, 64), "position_ids": torch.arange(3, 8).expand(3, 2, 5),
        "num_logits_to_keep": torch.tensor(2),
    }
    trace(model, decoder, inputs, {"conv": (128, 4), "recurrent": (4, 16, 16)}, graphs / "decoder_model_merged.onnx")
    steps = {0: "batch_size", 1: "sequence_length"}
    torch.onnx.export(
        decoder.embed_tokens, torch.ones(2, 5, dtype=torch.long), graphs / "embed_tokens.onnx", input_names=["input_ids"],
        output_names=["inputs_embeds"], dynamic_axes={"input_ids": steps, "inputs_embeds": steps}, dynamo=False,
    )
    (graphs / "vision_encoder.onnx").write_text("Nothing may read this.")


# While it is traced, a size is a tensor, which a convolution's options can't be.
conv1d = torch.nn.functional.conv1d
torch.nn.functional.conv1d = lambda *tensors, padding=0, groups=1, **rest: conv1d(
    *tensors, padding=int(padding), groups=int(groups), **rest
)
torch.manual_seed(0)
torch.set_grad_enabled(False)
answers = {}
for make, export in ((lfm2, trace_lfm2), (qwen, trace_qwen)):
    name, model = make.__name__, make().eval()
    for parameter, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in parameter), std=0.2)
    answers[name] = clear_answer(model)
    checkpoint = shutil.copytree(tokenizer, root / name)
    model.save_pretrained(checkpoint)
    build_with_genai(checkpoint, root / f"{name}-genai", "-p", "fp32", "-e", "cpu")
    build_with_genai(checkpoint, root / f"{name}-genai-int4", "-p", "int4", "-e", "cpu")
    build_with_genai(checkpoint, root / f"{name}-genai-fp16", "-p", "fp16", "-e", "webgpu", "--extra_options", "fuse_qk_norm_gqa=false")
    traced = shutil.copytree(checkpoint, root / f"{name}-torch", ignore=shutil.ignore_patterns("*.safetensors"))
    (traced / "onnx").mkdir()
    export(model, traced / "onnx")
(root / "answers.json").write_text(json.dumps(answers))
