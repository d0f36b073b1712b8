"""Records what Hugging Face transformers and sentence-transformers answer, for the tests to compare with.

    pip install torch transformers sentence-transformers
    python scripts/record-reference.py

Writes test/fixtures/reference.json. Answers are greedy, in float32, and end before the first step
whose best token leads by less than MIN_LEAD, because rounding could rightly choose another there.
"""

import json
import os
import pathlib
import random
import subprocess
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import sentence_transformers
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
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


@torch.no_grad()
def greedy(model: transformers.PreTrainedModel, prompt: list[int], count: int, end: int | None) -> list[int]:
    answer: list[int] = []
    while len(answer) < count and end not in answer:
        best = model(torch.tensor([prompt + answer]), use_cache=False).logits[0, -1].topk(2)
        if best.values[0] - best.values[1] <= MIN_LEAD:
            break
        answer.append(int(best.indices[0]))
    return answer


def record_tiny(folder: pathlib.Path) -> list[dict]:
    """Tries random prompts of each length until one has a clear lead all the way."""
    model = load(str(folder))
    generator = random.Random(1)
    cases = []
    for length in (5, 40, 300):
        answer: list[int] = []
        while len(answer) < 24:
            prompt = [generator.randrange(256) for _ in range(length)]
            answer = greedy(model, prompt, 24, None)
        cases.append({"prompt_ids": prompt, "output_ids": answer})
    return cases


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
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["The coach leaves at dawn.", "Ça roule, 馬車!", DIARY]  # The last is longer than the model takes.
    return [{"text": text, "vector": [round(float(value), 6) for value in model.encode(text)]} for text in texts]


with tempfile.TemporaryDirectory() as scratch:
    writer = ["node", "--import", "tsx", "test/support/write-checkpoints.ts", scratch]
    subprocess.run(writer, cwd=ROOT, check=True)
    tiny = {folder.name: record_tiny(folder) for folder in sorted(pathlib.Path(scratch).iterdir())}

reference = {
    "transformers": transformers.__version__,
    "tiny": tiny,
    "real": record_real(),
    "embeddings": record_embeddings(),
}
(ROOT / "test/fixtures/reference.json").write_text(json.dumps(reference) + "\n", encoding="utf-8")
