"""llama.cpp's C library through ctypes, with the structures of llama.h in the pinned release.

node-llama-cpp would make llama.cpp look worse than it is: it starts new threads for every token,
and its own memory would count. Python adds about 10 MiB, and some microseconds to a token.
"""

import pathlib
from ctypes import CDLL, POINTER, Structure, c_bool, c_char_p, c_float, c_int8, c_int32
from ctypes import c_size_t, c_uint64, c_void_p


def structure(*groups: tuple[type, str]) -> type:
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Struct", (Structure,), {"_fields_": fields})


ModelParameters = structure(
    (c_void_p, "devices tensor_buft_overrides"),
    (c_int32, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
    (c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
    (c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
)
ContextParameters = structure(
    (c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
    (c_int32, "n_threads n_threads_batch"),
    (c_int32, "ctx_type rope_scaling_type pooling_type attention_type flash_attn_type"),
    (c_float * 8, "rope_and_defrag"),
    (c_void_p, "cb_eval cb_eval_user_data"),
    (c_int32, "type_k type_v"),
    (c_size_t, "moe_cache_size"),
    (c_void_p, "abort_callback abort_callback_data"),
    (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
    (c_void_p, "samplers n_samplers ctx_other"),
)
QuantizeParameters = structure(
    (c_int32, "nthread ftype output_tensor_type token_embedding_type"),
    (c_bool, "allow_requantize quantize_output_tensor only_copy pure keep_split dry_run"),
    (c_void_p, "imatrix kv_overrides tt_overrides prune_layers"),
    (c_size_t, "max_buf_size"),
)
ThreadpoolParameters = structure(
    (c_bool * 512, "cpumask"),
    (c_int32, "n_threads prio poll"),
    (c_bool, "strict_cpu paused"),
)
Batch = structure(
    (c_int32, "n_tokens"),
    (POINTER(c_int32), "token"),
    (c_void_p, "embd"),
    (POINTER(c_int32), "pos n_seq_id"),
    (POINTER(POINTER(c_int32)), "seq_id"),
    (POINTER(c_int8), "logits"),
)

# Each function's result, and then its parameters.
SIGNATURES = {
    "ggml_backend_load": [c_void_p, c_char_p],
    "ggml_backend_load_all_from_path": [None, c_char_p],
    "ggml_backend_reg_by_name": [c_void_p, c_char_p],
    "ggml_backend_reg_get_proc_address": [c_void_p, c_void_p, c_char_p],
    "ggml_threadpool_params_default": [ThreadpoolParameters, c_int32],
    "llama_attach_threadpool": [None, c_void_p, c_void_p, c_void_p],
    "llama_backend_init": [None],
    "llama_batch_init": [Batch, c_int32, c_int32, c_int32],
    "llama_context_default_params": [ContextParameters],
    "llama_decode": [c_int32, c_void_p, Batch],
    "llama_get_logits": [c_void_p, c_void_p],
    "llama_get_memory": [c_void_p, c_void_p],
    "llama_init_from_model": [c_void_p, c_void_p, ContextParameters],
    "llama_memory_seq_rm": [c_bool, c_void_p, c_int32, c_int32, c_int32],
    "llama_model_default_params": [ModelParameters],
    "llama_model_get_vocab": [c_void_p, c_void_p],
    "llama_model_load_from_file": [c_void_p, c_char_p, ModelParameters],
    "llama_model_quantize": [c_int32, c_char_p, c_char_p, POINTER(QuantizeParameters)],
    "llama_model_quantize_default_params": [QuantizeParameters],
    "llama_model_size": [c_uint64, c_void_p],
    "llama_print_system_info": [c_char_p],
    "llama_sampler_init_greedy": [c_void_p],
    "llama_sampler_sample": [c_int32, c_void_p, c_void_p, c_int32],
    "llama_vocab_n_tokens": [c_int32, c_void_p],
}


def load(folder: str) -> CDLL:
    library = CDLL(str(next(pathlib.Path(folder).glob("libllama.*"))))
    for name, (result, *parameters) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library
