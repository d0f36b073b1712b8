"""Records what transformers writes for the tiny Whispers of test/support/tiny-whisper.ts.

    python scripts/record-whisper.py

Writes test/fixtures/whisper.json. Answers are greedy and in float32. Sounds are drawn until the best token
leads by MIN_LEAD at every step.
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import soundfile
import torch
import transformers

ROOT = pathlib.Path(__file__).resolve().parent.parent
MIN_LEAD = 0.01
SOUNDS = 40
WRITE_FILES = f"""
import fs from 'node:fs';
import {{ tinyWhisper, tuneFile, WHISPERS }} from './test/support/tiny-whisper.ts';
process.chdir(process.argv[1]);
for (const [variant, options] of Object.entries(WHISPERS)) {{
  fs.mkdirSync(variant);
  for (const [name, content] of Object.entries(tinyWhisper(options)))
    fs.writeFileSync(`${{variant}}/${{name}}`, content instanceof Uint8Array ? content : JSON.stringify(content));
}}
for (let seed = 0; seed < {SOUNDS}; seed++) fs.writeFileSync(`${{seed}}.wav`, tuneFile(seed));
"""
CASES = {
    "multilingual": [
        {},
        {"return_timestamps": True},
        {"return_timestamps": True, "language": "de", "task": "translate"},
        {"return_timestamps": True, "prompt": "Ab, cd"},
    ],
    "english": [{}, {"return_timestamps": True}],
}


def record(folder: pathlib.Path, seeds) -> list[dict]:
    model, report = transformers.WhisperForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"]:
        sys.exit(f"{folder.name} lacks {sorted(report['missing_keys'])}")
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)

    def clear_answer(parameters: dict) -> dict:
        options = {"task": "transcribe"} if model.generation_config.is_multilingual else {}
        options |= parameters
        if prompt := options.pop("prompt", None):
            options["prompt_ids"] = torch.tensor([model.generation_config.prev_sot_token_id, *f" {prompt}".encode()])
        for seed in seeds:
            samples, rate = soundfile.read(folder.parent / f"{seed}.wav", dtype="float32")
            features = extractor(samples, sampling_rate=rate, return_tensors="pt").input_features
            result = model.generate(
                features,
                max_new_tokens=24,
                force_unique_generate_call=True,
                return_dict_in_generate=True,
                output_scores=True,
                **options,
            )
            rows, ids = torch.cat(result.scores), result.sequences[0].tolist()
            if len(rows) >= 8 and (rows.topk(2).values.diff() < -MIN_LEAD).all():
                return {
                    "seed": seed,
                    "parameters": parameters,
                    "prompt_ids": ids[: -len(rows)],
                    "output_ids": ids[-len(rows) :],
                    "avg_logprob": round(float(rows.log_softmax(-1).max(-1).values.mean()), 5),
                }
        sys.exit(f"{folder.name} has no clear answer for {parameters}")

    return [clear_answer(parameters) for parameters in CASES[folder.name]]


transformers.logging.disable_progress_bar()
with tempfile.TemporaryDirectory() as scratch:
    subprocess.run(["node", "--import", "tsx", "--input-type=module", "-e", WRITE_FILES, scratch], cwd=ROOT, check=True)
    seeds = iter(range(SOUNDS))
    recorded = {variant: record(pathlib.Path(scratch, variant), seeds) for variant in CASES}
(ROOT / "test/fixtures/whisper.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n", encoding="utf-8")
