"""Saves tiny sentence-transformers models with drawn modules, and prints the original's vectors.

Usage: sentence-models.py FOLDER SEED COUNT
"""
import json
import random
import shutil
import sys
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

root, seed, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
draw = random.Random(seed)
torch.manual_seed(seed)

WIDTH = 16
LETTERS = "abcdeABCDEéÉßσςΣοΟдД海:.?"
FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
ACTIVATIONS = """CELU ELU GELU Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish ReLU
ReLU6 SELU Sigmoid SiLU Softplus Softsign Tanh Tanhshrink""".split()


def dealt(items):
    """Every item comes once before any comes again."""
    while True:
        yield from draw.sample(items, len(items))


activations, first_modes = dealt(ACTIVATIONS), dealt(list(FLAGS))


class States(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, input_ids, token_type_ids):
        return self.bert(input_ids=input_ids, token_type_ids=token_type_ids).last_hidden_state


def save_encoder(folder):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *LETTERS, *(f"##{letter}" for letter in LETTERS), "ab", "##de"]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)])
    roles = dict(zip(["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"], special))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(folder)
    config = BertConfig(
        vocab_size=len(pieces), hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
        max_position_embeddings=48, initializer_range=0.3, attn_implementation="eager",
    )
    bert = BertModel(config).eval()
    bert.save_pretrained(folder)
    ids = torch.tensor([[2, 5, 6, 3]])
    names = ["input_ids", "token_type_ids", "last_hidden_state"]
    torch.onnx.export(
        States(bert).eval(), (ids, ids * 0), folder / "model.onnx", input_names=names[:2], output_names=names[2:],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names}, dynamo=False,
    )


def text(words):
    return " ".join("".join(draw.choices(LETTERS, k=draw.randint(1, 5))) for _ in range(words))


def draw_modules(encoder):
    first = next(first_modes)
    modes = [first, *draw.sample([mode for mode in FLAGS if mode != first], draw.choice([0, 0, 1, 3]))]
    chain = [
        modules.Transformer(str(encoder), max_seq_length=draw.choice([None, 24, 32])),
        modules.Pooling(WIDTH, modes, include_prompt=draw.random() < 0.5),
    ]
    width = WIDTH * len(modes)
    for kind in draw.choices(["Dense", "LayerNorm", "Normalize", "Dropout"], [4, 1, 1, 1], k=draw.randint(0, 4)):
        if kind == "Dense":
            size = draw.choice([width, 8, 12])
            activation = getattr(torch.nn, next(activations))()
            chain.append(modules.Dense(width, size, draw.random() < 0.5, activation, use_residual=draw.random() < 0.3))
            width = size
        else:
            chain.append(modules.LayerNorm(width) if kind == "LayerNorm" else getattr(modules, kind)())
        # Wide enough to reach both sides of every activation's bends.
        for weight in chain[-1].parameters():
            torch.nn.init.normal_(weight, std=0.7)
    return chain + [modules.Normalize()] * (draw.random() < 0.5)


def rewrite(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def as_older_versions_save(folder, model):
    old_type = lambda module: "sentence_transformers.models." + module["type"].split(".")[-1]
    rewrite(folder / "modules.json", lambda listed: [module | {"type": old_type(module)} for module in listed])
    rewrite(folder / "sentence_bert_config.json", lambda _: {"max_seq_length": draw.choice([20, 40]), "do_lower_case": draw.random() < 0.7})
    pooling = model[1]
    modes = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    flags = {f"pooling_mode_{flag}": mode in modes for mode, flag in FLAGS.items()}
    rewrite(folder / "1_Pooling/config.json", lambda _: {"word_embedding_dimension": WIDTH, **flags, "include_prompt": pooling.include_prompt})
    for normalize in folder.glob("*_Normalize"):
        shutil.rmtree(normalize)


save_encoder(encoder := root / "encoder")
cases = []
for index in range(count):
    folder = root / f"drawn-{index}"
    prompts = {"query": text(1) + ": ", "passage": text(2) + " "}
    model = SentenceTransformer(
        modules=draw_modules(encoder), prompts=prompts, default_prompt_name=draw.choice([None, "query"]),
        truncate_dim=draw.choice([None, None, 5]), device="cpu",
    )
    model.save(str(folder), create_model_card=False)
    if index % 2:
        as_older_versions_save(folder, model)
    (folder / "onnx").mkdir()
    shutil.copy(encoder / "model.onnx", folder / "onnx")
    saved = SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    texts = [text(1), text(4), text(30), f" {text(1)} [MASK] ΟΣ x\n", ""]
    requests = [
        {"input": texts, "prompt_name": name, "vectors": saved.encode(texts, prompt_name=name).tolist()}
        for name in (None, "passage")
    ]
    cases.append({"folder": str(folder), "modules": str(saved), "requests": requests})
print(json.dumps(cases))
