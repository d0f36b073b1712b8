"""What transformers makes of seeded texts in many scripts. Usage: tokenizer-reference.py FOLDER MAX_TOKENS

It writes a folder of tokenizer files for each case under FOLDER, and prints
{"texts": [TEXT], "cases": {NAME: [{"ids", "cut", "decoded"}]}}.
"""
import json
import random
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import AutoTokenizer

draw = random.Random(12)
ROOT, MAX_TOKENS = Path(sys.argv[1]), int(sys.argv[2])
PUBLISHED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "bert-cased": "google-bert/bert-base-cased",
    "bert-multilingual": "google-bert/bert-base-multilingual-cased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "t5": "google-t5/t5-small",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "minilm-multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]

WORDS = """the The tide's I'LL don't 1234567 3.14 ½ ² ① ﬁne Straße ẞ İstanbul ışık ǅ naïve nai\u0308ve Tiếng ΟΔΟΣ Σ ΣΑΣ. οδός ПРИЛИВ ёж
שָׁלוֹם المَدّ ज्वार জোয়ার அலை น้ำขึ้น 潮汐 𠮷 しお ｼｵ ＡＢ 조수 ᄌᆞ ማዕበል მოქცევა 🌊 👩🏽‍🚀 🇨🇭 … — « » $5 a_b C:\\x ## ▁ Ġ . , ! ? n't
<s> </s> <unk> <mask> [MASK] [SEP] <|endoftext|> <|im_end|> <extra_id_0> <|pause|> <|Wait|> <|wait|> <pad>""".split()
GAPS = ["", " ", " ", " ", " ", "  ", "\n", "\n\n ", "\r\n", "\t", "\xa0", "\x85", "\u3000", "\u200b", "\ufeff", "\0", "\xad"]
BLOCKS = [(0x20, 0x24F), (0x300, 0x6FF), (0x900, 0x10FF), (0x1E00, 0x2BFF), (0x3000, 0x9FFF), (0xAC00, 0xD7A3), (0xF900, 0xFFFD), (0x1D400, 0x1FAFF)]


def word():
    block = draw.choice(BLOCKS)
    return draw.choice(WORDS) if draw.random() < 0.75 else "".join(chr(draw.randint(*block)) for _ in range(draw.randint(1, 5)))


def text(words):
    return "".join(draw.choice(GAPS) + word() for _ in range(words)) + draw.choice(GAPS)


def edit(file, fields):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


def variant(name, base, **files):
    """A copy of a case with other fields in its files."""
    shutil.copytree(ROOT / base, ROOT / name)
    for stem, fields in files.items():
        edit(ROOT / name / f"{stem}.json", fields)


def write_llama(folder):
    """A small tokenizer in the form of Llama 2's, which falls back to bytes."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theid", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)])
    tokenizer.add_special_tokens(pieces[:3])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "config.json", {"model_type": "llama"})
    edit(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})


for name, repository in PUBLISHED.items():
    shutil.copytree(snapshot_download(repository, allow_patterns=FILES), ROOT / name, ignore=lambda _, names: set(names) - set(FILES))
# Its class would drop the rule for digits that tokenizer.json has, and that the model was trained with.
edit(ROOT / "smollm2/tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
write_llama(ROOT / "llama")

variant("added_tokens_decoder", "bert", tokenizer_config={"added_tokens_decoder": {
    "30523": {"content": "<|Wait|>", "normalized": True},
    "30522": {"content": "<|pause|>", "special": True, "lstrip": True, "rstrip": True},
    "30600": {"content": "tide", "single_word": True},
}})
variant("named tokens", "smollm2", tokenizer_config={"pause_token": "<|pause|>", "pad_token": "<pad>", "additional_special_tokens": ["<|Wait|>"]})
variant("extra_special_tokens", "gpt2", tokenizer_config={"extra_special_tokens": {"pause_token": "<|pause|>"}, "sep_token": "the"})
variant("older files", "gpt2", tokenizer_config={"pad_token": "<unk>"}, added_tokens={"<|Wait|>": 50258, "<|pause|>": 50257},
        special_tokens_map={"pad_token": {"content": "<pad>", "lstrip": True, "normalized": False}, "additional_special_tokens": ["<mask>"]})
variant("older files beside a newer config", "smollm2", added_tokens={"<|pause|>": 49152})
variant("add_bos_token", "gpt2", tokenizer_config={"add_bos_token": True, "add_eos_token": True})
variant("add_prefix_space", "roberta", tokenizer_config={"add_prefix_space": True})
variant("do_lower_case", "bert", tokenizer_config={"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False})
variant("truncation_side", "bert", tokenizer_config={"truncation_side": "left"})

texts = ["", " ", " ½", "ΟΔΟΣ", "a" + " " * 9000 + "b", "x" * 9000 + " tide", text(2000)] + [text(draw.randint(1, 12)) for _ in range(400)]


def results(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    whole, cut = tokenizer(texts).input_ids, tokenizer(texts, truncation=True, max_length=MAX_TOKENS).input_ids
    return [{"ids": ids, "cut": kept, "decoded": tokenizer.decode(ids, clean_up_tokenization_spaces=False)} for ids, kept in zip(whole, cut)]


print(json.dumps({"texts": texts, "cases": {folder.name: results(folder) for folder in ROOT.iterdir()}}))
