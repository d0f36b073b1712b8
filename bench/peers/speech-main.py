"""faster-whisper's process. It answers each line of JSON: a trial with its time and text, or a text with its errors."""

import json
import pathlib
import sys
import time

import jiwer
from faster_whisper import BatchedInferencePipeline, WhisperModel
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

options = json.loads(sys.argv[1])
model = WhisperModel(options["model"], device="cpu", compute_type="int8", cpu_threads=options["threads"])
# Whisper's own normaliser, so that neither punctuation nor the spelling of numbers counts.
normalize = EnglishTextNormalizer(json.loads(pathlib.Path(options["spellings"]).read_text(encoding="utf-8")))

for line in sys.stdin:
    trial = json.loads(line)
    if "said" in trial:
        print(jiwer.wer(normalize(trial["said"]), normalize(trial["written"])), flush=True)
        continue
    engine = BatchedInferencePipeline(model) if "batch_size" in trial["settings"] else model
    start = time.perf_counter()
    segments, _ = engine.transcribe(trial["file"], beam_size=1, best_of=1, **trial["settings"])
    text = "".join(segment.text for segment in segments)
    print(json.dumps({"seconds": time.perf_counter() - start, "text": text}), flush=True)
