"""Records what transformers answers for the tiny checkpoints in test/support/families/.

    python scripts/record-families.py [GROUP...]

Writes test/fixtures/families/GROUP.json. The group "adapters" is that of test/support/tiny-adapter.ts,
and PEFT answers for it. Answers are greedy and in float32, and each token comes from a
pass over the whole text. Prompts are drawn until the best token leads by MIN_LEAD at every step.
"""

import json
import os
import pathlib
import random
import subprocess
import sys
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import peft
import torch
import transformers

ROOT = pathlib.Path(__file__).resolve().parent.parent
MIN_LEAD = 0.01
# The last is longer than a chunk of prefill, and than the buffer of a small window.
PROMPT_LENGTHS = (5, 40, 300)
ANSWER_LENGTH = 12


def load(folder: pathlib.Path) -> transformers.PreTrainedModel:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    # transformers would fill in random weights for tensors that the tests have misnamed.
    if report["missing_keys"]:
        sys.exit(f"{folder.name} lacks {sorted(report['missing_keys'])}")
    if (folder / "adapter").exists():
        model = peft.PeftModel.from_pretrained(model, folder / "adapter")
    return model.float().eval()


def logits_of(model: transformers.PreTrainedModel, ids: list[int]) -> torch.Tensor:
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0]


def clear_answer(model: transformers.PreTrainedModel, length: int, generator: random.Random) -> dict:
    for _ in range(100):
        prompt = [generator.randrange(256) for _ in range(length)]
        answer: list[int] = []
        while (best := logits_of(model, prompt + answer)[-1].topk(2)).values.diff() < -MIN_LEAD:
            answer.append(int(best.indices[0]))
            if len(answer) == ANSWER_LENGTH:
                return {"prompt_ids": prompt, "output_ids": answer}
    sys.exit(f"{model.name_or_path} has no clear answers: its logits are too close together.")


def record(folder: pathlib.Path) -> dict:
    model, generator = load(folder), random.Random(1)
    answers = [clear_answer(model, length, generator) for length in PROMPT_LENGTHS]
    text = answers[-1]["prompt_ids"]
    rows = logits_of(model, text).log_softmax(-1)
    return {"answers": answers, "logprobs": [round(float(row[token]), 5) for row, token in zip(rows, text[1:])]}


transformers.logging.disable_progress_bar()
groups = sys.argv[1:] or [file.stem for file in (ROOT / "test/support/families").iterdir()]
with tempfile.TemporaryDirectory() as scratch:
    subprocess.run(["node", "--import", "tsx", "test/support/write-checkpoints.ts", scratch, *groups], cwd=ROOT, check=True)
    for group in groups:
        recorded = {folder.name: record(folder) for folder in sorted(pathlib.Path(scratch, group).iterdir())}
        text = json.dumps(recorded, separators=(",", ":"))
        (ROOT / f"test/fixtures/families/{group}.json").write_text(text + "\n", encoding="utf-8")
