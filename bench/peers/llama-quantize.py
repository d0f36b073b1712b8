"""Calls the function behind `llama-quantize`, and prints the seconds that it took.

llama-quantize.py LIBRARIES SOURCE TARGET TYPE THREADS
"""

import sys
import time

import libllama

FILE_TYPES = {"Q4_0": 2, "Q4_K_M": 15}

folder, source, target, file_type, threads = sys.argv[1:]
lib = libllama.load(folder)
parameters = lib.llama_model_quantize_default_params()
parameters.ftype, parameters.nthread = FILE_TYPES[file_type], int(threads)
start = time.perf_counter()
if lib.llama_model_quantize(source.encode(), target.encode(), parameters) != 0:
    sys.exit(f"llama.cpp can't quantise {source}")
print(time.perf_counter() - start)
