"""What llama.cpp makes of GGUF files. Usage: reference.py LIBRARIES JOBS_FILE

It prints a list with a result for each job, or with {"error"} where one failed.
- {"checkpoint", "floats", "pre", "file", "type", "isPure", "tokens"} converts a checkpoint to `floats` unless that
  exists, quantises that to `file`, and gives {"logprobs"} of each token after the first. {"exact"} are those of
  the same weights as float32, with which llama.cpp rounds no activations. {"types"} gives the tensors
  that match a pattern another type.
- {"file", "texts"} gives {"ids"} of each text.
"""

import ctypes
import json
import sys
import traceback
from pathlib import Path

import gguf
import numpy as np
from converter import converter_for

HERE = Path(__file__).parent
sys.path.append(str(HERE / "../../../bench/peers"))
import libllama

libllama.SIGNATURES |= {
    "llama_free": [None, ctypes.c_void_p],
    "llama_log_set": [None, ctypes.c_void_p, ctypes.c_void_p],
    "llama_model_free": [None, ctypes.c_void_p],
    "llama_tokenize": [ctypes.c_int32, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_bool, ctypes.c_bool],
}
lib = libllama.load(sys.argv[1])
lib.ggml_backend_load_all_from_path(sys.argv[1].encode())
lib.llama_backend_init()

log = []
keep_line = ctypes.CFUNCTYPE(None, ctypes.c_int32, ctypes.c_char_p, ctypes.c_void_p)(lambda _, line, __: log.append(line))
lib.llama_log_set(keep_line, None)


def check(succeeded):
    if not succeeded:
        raise RuntimeError(b"".join(log[-8:]).decode(errors="replace"))
    return succeeded


Override = libllama.structure((ctypes.c_char_p, "pattern"), (ctypes.c_int32, "type"))


def quantize(source, target, name, is_pure, types=None):
    parameters = lib.llama_model_quantize_default_params()
    if types:
        # The list ends with an empty entry.
        overrides = (Override * (len(types) + 1))(*[(pattern.encode(), gguf.GGMLQuantizationType[kind]) for pattern, kind in types.items()])
        parameters.tt_overrides = ctypes.addressof(overrides)
    parameters.ftype = gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"]
    parameters.nthread, parameters.pure, parameters.allow_requantize = 1, is_pure, True
    check(lib.llama_model_quantize(source.encode(), target.encode(), parameters) == 0)


def load(file, vocab_only):
    parameters = lib.llama_model_default_params()
    parameters.vocab_only, parameters.use_extra_bufts = vocab_only, False
    return check(lib.llama_model_load_from_file(file.encode(), parameters))


def logprobs_of(file, tokens):
    model = load(file, False)
    parameters = lib.llama_context_default_params()
    parameters.n_ctx = parameters.n_batch = parameters.n_ubatch = len(tokens)
    parameters.n_threads = parameters.n_threads_batch = 1
    # Its keys and values would otherwise be rounded to float16.
    parameters.flash_attn_type = parameters.type_k = parameters.type_v = 0
    context = check(lib.llama_init_from_model(model, parameters))
    batch = lib.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for index, token in enumerate(tokens):
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
        batch.pos[index], batch.token[index], batch.logits[index] = index, token, True
    check(lib.llama_decode(context, batch) == 0)
    width = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
    raw = ctypes.string_at(lib.llama_get_logits(context), 4 * width * len(tokens))
    logits = np.frombuffer(raw, np.float32).reshape(len(tokens), width)[:-1].astype(np.float64)
    lib.llama_free(context)
    lib.llama_model_free(model)
    logits -= logits.max(axis=1, keepdims=True)
    return (logits[range(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(axis=1))).tolist()


def ids_of(file, texts):
    model = load(file, True)
    found = []
    for text in map(str.encode, texts):
        ids = (ctypes.c_int32 * (3 * len(text) + 8))()
        count = lib.llama_tokenize(lib.llama_model_get_vocab(model), text, len(text), ids, len(ids), True, True)
        found.append(ids[:count])
    lib.llama_model_free(model)
    return found


def run(job):
    if "texts" in job:
        return {"ids": ids_of(job["file"], job["texts"])}
    if not Path(job["floats"]).exists():
        converter_for(Path(job["checkpoint"])).write(job["floats"], job.get("pre", "gpt-2"))
    quantize(job["floats"], job["file"], job["type"], job.get("isPure", False), job.get("types"))
    unpacked = job["floats"] + ".unpacked"
    quantize(job["file"], unpacked, "F32", True)
    return {"logprobs": logprobs_of(job["file"], job["tokens"]), "exact": logprobs_of(unpacked, job["tokens"])}


def attempt(job):
    try:
        return run(job)
    except Exception:
        return {"error": traceback.format_exc()}


print(json.dumps([attempt(job) for job in json.loads(Path(sys.argv[2]).read_text())]))
