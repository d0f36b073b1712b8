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


def generate(prompt: list[int], new_tokens: int) -> dict:
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(
        do_sample=False,
        past_present_share_buffer=True,
        max_length=options["context"],
        # So that no end token cuts a trial short.
        min_length=len(prompt) + new_tokens,
    )
    generator = genai.Generator(model, parameters)
    start = time.perf_counter()
    generator.append_tokens(prompt)
    generator.generate_next_token()
    first = time.perf_counter()
    for _ in range(new_tokens - 1):
        generator.generate_next_token()
    last = time.perf_counter()
    return {
        "firstTokenMs": 1000 * (first - start),
        "decodeMs": 1000 * (last - first),
        "tokens": generator.get_sequence(0)[len(prompt) :].tolist(),
    }


for line in sys.stdin:
    trial = json.loads(line)
    print(json.dumps(generate(trial["prompt"], trial["newTokens"])), flush=True)
