"""onnxruntime-genai's process. It answers each trial, a line of JSON, with its timing."""

import json
import sys
import time

import onnxruntime_genai as genai

options = json.loads(sys.argv[1])
config = genai.Config(options["folder"])
session = {"intra_op_num_threads": options["threads"]}
config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
model = genai.Model(config)

parameters = genai.GeneratorParams(model)
parameters.set_search_options(
    do_sample=False,
    past_present_share_buffer=True,
    max_length=options["context"],
    # So that no end token cuts a trial short.
    min_length=options["context"],
)
generator = genai.Generator(model, parameters)

for line in sys.stdin:
    trial = json.loads(line)
    [prompt] = trial["prompts"]
    cached = trial["cachedTokens"]
    generator.rewind_to(cached)
    start = time.perf_counter()
    generator.append_tokens(prompt[cached:])
    generator.generate_next_token()
    first = time.perf_counter()
    for _ in range(trial["newTokens"] - 1):
        generator.generate_next_token()
    timing = {
        "firstTokenMs": 1000 * (first - start),
        "lastTokenMs": 1000 * (time.perf_counter() - start),
        "laterTokens": len(generator.get_sequence(0)) - len(prompt) - 1,
    }
    print(json.dumps(timing), flush=True)
