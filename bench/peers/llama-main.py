"""llama.cpp's process. It says what it has loaded, and then answers each request, a line of JSON."""

import ctypes
import json
import sys
import time

import libllama

options = json.loads(sys.argv[1])
threads, sequences = options["threads"], options["sequences"]
load_start = time.perf_counter()

lib = libllama.load(options["libraries"])
if variant := options.get("variant"):
    lib.ggml_backend_load(f"{options['libraries']}/libggml-cpu-{variant}.so".encode())
else:
    lib.ggml_backend_load_all_from_path(options["libraries"].encode())
lib.llama_backend_init()

model_parameters = lib.llama_model_default_params()
model_parameters.load_mode = int(options["mmap"])
model_parameters.use_extra_bufts = options["repacks"]
model = lib.llama_model_load_from_file(options["gguf"].encode(), model_parameters)
if not model:
    sys.exit("llama.cpp could not load the model")

parameters = lib.llama_context_default_params()
parameters.n_ctx = parameters.n_batch = sequences * options["context"]
parameters.n_ubatch = options["batchSize"]
parameters.n_seq_max = sequences
parameters.n_threads = parameters.n_threads_batch = threads
parameters.flash_attn_type = int(options["flashAttention"])
context = lib.llama_init_from_model(model, parameters)
if not context:
    sys.exit("llama.cpp could not make a context")

# Threads that last, as llama-bench has them.
cpu = lib.ggml_backend_reg_by_name(b"CPU")
signature = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(libllama.ThreadpoolParameters))
new_pool = signature(lib.ggml_backend_reg_get_proc_address(cpu, b"ggml_threadpool_new"))
lib.llama_attach_threadpool(context, new_pool(lib.ggml_threadpool_params_default(threads)), None)

batch = lib.llama_batch_init(parameters.n_batch, 0, 1)
sampler = lib.llama_sampler_init_greedy()
load_ms = 1000 * (time.perf_counter() - load_start)


def keep_cached(sequence: int, length: int) -> None:
    lib.llama_memory_seq_rm(lib.llama_get_memory(context), sequence, length, -1)


def decode(rows: list[tuple[int, int, int, bool]]) -> None:
    """A row is a sequence, a position, a token, and whether its logits are wanted."""
    batch.n_tokens = len(rows)
    for index, (sequence, position, token, wants_logits) in enumerate(rows):
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        batch.pos[index], batch.token[index], batch.logits[index] = position, token, wants_logits
    if lib.llama_decode(context, batch) != 0:
        sys.exit("llama_decode failed")


def next_tokens(rows: list[tuple[int, int, int, bool]]) -> list[int]:
    decode(rows)
    wanted = [index for index, row in enumerate(rows) if row[3]]
    return [lib.llama_sampler_sample(sampler, context, index) for index in wanted]


def generate(prompts: list[list[int]], cached: int, new_tokens: int) -> dict:
    """All prompts go in one batch, and so does each step of all sequences."""
    rows = []
    for sequence, prompt in enumerate(prompts):
        keep_cached(sequence, cached)
        last = len(prompt) - 1
        rows += [(sequence, at, prompt[at], at == last) for at in range(cached, last + 1)]
    start = time.perf_counter()
    tokens = next_tokens(rows)
    first = time.perf_counter()
    for step in range(new_tokens - 1):
        tokens = next_tokens(
            [(index, len(prompts[index]) + step, token, True) for index, token in enumerate(tokens)]
        )
    return {
        "firstTokenMs": 1000 * (first - start),
        "lastTokenMs": 1000 * (time.perf_counter() - start),
        "laterTokens": len(tokens) * (new_tokens - 1),
    }


def write_logits(tokens: list[int], file: str) -> dict:
    keep_cached(0, 0)
    decode([(0, position, token, True) for position, token in enumerate(tokens)])
    width = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
    with open(file, "wb") as output:
        output.write(ctypes.string_at(lib.llama_get_logits(context), 4 * width * len(tokens)))
    return {}


def reply(value: dict) -> None:
    print(json.dumps(value), flush=True)


system = lib.llama_print_system_info().decode()
reply({"system": system, "loadMs": load_ms, "weightBytes": lib.llama_model_size(model)})
for line in sys.stdin:
    request = json.loads(line)
    if "file" in request:
        reply(write_logits(request["tokens"], request["file"]))
    else:
        reply(generate(request["prompts"], request["cachedTokens"], request["newTokens"]))
