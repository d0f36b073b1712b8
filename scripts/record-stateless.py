"""Records transformers' outputs for the tiny checkpoints in test/support/tiny-stateless.ts.

    python scripts/record-stateless.py

Writes test/fixtures/stateless.json. Of a large output it keeps about MOST_VALUES values, evenly spread.
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers

ROOT = pathlib.Path(__file__).resolve().parent.parent
MOST_VALUES = 100


def record(folder: pathlib.Path) -> dict:
    [name] = json.loads((folder / "config.json").read_text(encoding="utf-8"))["architectures"]
    classifies = name.endswith("Classification")
    kind = getattr(transformers, name) if classifies else transformers.AutoModel
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    # transformers would fill in random weights for tensors that the tests have misnamed.
    if missing := [key for key in report["missing_keys"] if classifies or not key.startswith("pooler.")]:
        sys.exit(f"{folder.name} lacks {sorted(missing)}")
    given = json.loads((folder / "inputs.json").read_text(encoding="utf-8"))
    inputs = {port: torch.tensor(values).reshape(given["shape"]) for port, values in given["values"].items()}
    port = "logits" if classifies else "last_hidden_state"
    with torch.no_grad():
        output = model.eval()(**inputs)[port]
    # An odd step passes through all the columns.
    step = output.numel() // MOST_VALUES | 1
    values = [round(value, 6) for value in output.flatten()[::step].tolist()]
    return {"name": port, "shape": list(output.shape), "step": step, "values": values}


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
with tempfile.TemporaryDirectory() as scratch:
    subprocess.run(["node", "--import", "tsx", "test/support/write-stateless.ts", scratch], cwd=ROOT, check=True)
    recorded = {folder.name: record(folder) for folder in sorted(pathlib.Path(scratch).iterdir())}
(ROOT / "test/fixtures/stateless.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n", encoding="utf-8")
