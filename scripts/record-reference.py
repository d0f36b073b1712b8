"""Records what Hugging Face transformers and sentence-transformers answer, for the tests to compare with.

    pip install torch transformers sentence-transformers
    python scripts/record-reference.py [PART...]

Writes test/fixtures/reference.json, or just the named parts of it: tiny, hybrids, windowed, real,
embeddings, logits.
Answers are greedy, in float32, and end before the first step
whose best token leads by less than MIN_LEAD, because rounding could rightly choose another there.
"""

import json
import os
import pathlib
import random
import subprocess
import sys
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch
import transformers

ROOT = pathlib.Path(__file__).resolve().parent.parent
MIN_LEAD = 0.01
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIARY = " ".join(f"On day {day} the coach drove {day * 7} miles." for day in range(1, 31))
QUESTIONS = [
    "What is the capital of France?",
    "Write a short poem about rain, with an emoji or two. ☔",
    f"{DIARY} What is this text about?",  # Longer than one chunk of prefill.
]


def load(source: str) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(source).float().eval()


@torch.no_grad()
def greedy(model: transformers.PreTrainedModel, prompt: list[int], count: int, end: int | None) -> list[int]:
    answer: list[int] = []
    while len(answer) < count and end not in answer:
        best = model(torch.tensor([prompt + answer]), use_cache=False).logits[0, -1].topk(2)
        if best.values[0] - best.values[1] <= MIN_LEAD:
            break
        answer.append(int(best.indices[0]))
    return answer


def record_tiny(folder: pathlib.Path, lengths: tuple[int, ...]) -> list[dict]:
    """Tries random prompts of each length until one has a clear lead all the way."""
    model = load(str(folder))
    generator = random.Random(1)
    cases = []
    for length in lengths:
        answer: list[int] = []
        while len(answer) < 24:
            prompt = [generator.randrange(256) for _ in range(length)]
            answer = greedy(model, prompt, 24, None)
        cases.append({"prompt_ids": prompt, "output_ids": answer})
    return cases


def write_checkpoints(scratch: str, group: str) -> pathlib.Path:
    root = pathlib.Path(scratch) / group
    writer = ["node", "--import", "tsx", "test/support/write-checkpoints.ts", scratch, group]
    subprocess.run(writer, cwd=ROOT, check=True)
    return root


def record_group(scratch: str, group: str, lengths: tuple[int, ...] = (5, 40, 300)) -> dict:
    return {folder.name: record_tiny(folder, lengths) for folder in sorted(write_checkpoints(scratch, group).iterdir())}


def record_real() -> list[dict]:
    model = load(REAL_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    cases = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        answer = greedy(model, prompt, 32, tokenizer.eos_token_id)
        text = tokenizer.decode(answer, skip_special_tokens=True)
        cases.append({"messages": messages, "prompt_tokens": len(prompt), "output_ids": answer, "text": text})
    return cases


def record_embeddings() -> list[dict]:
    import sentence_transformers

    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["The coach leaves at dawn.", "Ça roule, 馬車!", DIARY]  # The last is longer than the model takes.
    return [{"text": text, "vector": [round(float(value), 6) for value in model.encode(text)]} for text in texts]


@torch.no_grad()
def record_logprobs(model: transformers.PreTrainedModel, prompt: list[int]) -> dict:
    """Of each token after the first, of a prompt and its greedy answer."""
    answer = greedy(model, prompt, 6, None)
    ids = prompt + answer
    outputs = model(torch.tensor([ids[:-1]]), output_hidden_states=True)
    rows = outputs.logits[0].log_softmax(-1)
    return {
        "prompt_ids": prompt,
        "output_ids": answer,
        "logprobs": rounded(row[token] for row, token in zip(rows, ids[1:])),
        "top_logprobs": [rounded(row.topk(3).values) for row in rows],
        "logprobs_of_token_7": rounded(rows[:, 7]),
        "hidden_state": rounded(outputs.hidden_states[-1][0, -1]),
    }


def rounded(values) -> list[float]:
    return [round(float(value), 5) for value in values]


def record_samplers() -> dict:
    """The probabilities that transformers' own processors leave of some logits."""
    generator = random.Random(2)
    logits = [round(generator.uniform(-3, 3), 3) for _ in range(16)]
    seen = [0, 1, 2, 3, 5, 8, 13]
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    together = {"repetition_penalty": 1.7, "temperature": 1.6, "top_k": 9, "top_p": 0.85, "min_p": 0.3}
    cases = []
    for settings in [*({name: value} for name, value in together.items()), together]:
        scores = torch.tensor([logits])
        for name, value in settings.items():
            scores = processors[name](value)(torch.tensor([seen]), scores)
        cases.append({"settings": settings, "probabilities": rounded(scores[0].softmax(-1))})
    return {"logits": logits, "seen": seen, "cases": cases}


def record_logits(tiny: pathlib.Path) -> dict:
    generator = random.Random(3)
    text = "The coach left the inn at dawn, and by noon it had crossed the river. The capital of France is"
    return {
        "transformers": transformers.__version__,
        "tiny": record_logprobs(load(str(tiny)), [generator.randrange(256) for _ in range(40)]),
        "real": record_logprobs(load(REAL_MODEL), transformers.AutoTokenizer.from_pretrained(REAL_MODEL).encode(text)),
        "samplers": record_samplers(),
    }


file = ROOT / "test/fixtures/reference.json"
reference = json.loads(file.read_text(encoding="utf-8")) if sys.argv[1:] else {"transformers": transformers.__version__}
with tempfile.TemporaryDirectory() as scratch:
    parts = {
        "tiny": lambda: record_group(scratch, "tiny"),
        "hybrids": lambda: record_group(scratch, "hybrids"),
        "windowed": lambda: record_group(scratch, "windowed", (5, 270, 700)),
        "real": record_real,
        "embeddings": record_embeddings,
        "logits": lambda: record_logits(write_checkpoints(scratch, "tiny") / "llama"),
    }
    for part in sys.argv[1:] or parts:
        reference[part] = parts[part]()
file.write_text(json.dumps(reference) + "\n", encoding="utf-8")
