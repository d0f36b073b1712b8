"""sentence-transformers' process. It answers each trial, a line of JSON, with its time and its vectors."""

import json
import sys
import time

import torch
from sentence_transformers import SentenceTransformer

options = json.loads(sys.argv[1])
torch.set_num_threads(options["threads"])
model = SentenceTransformer(options["folder"], device="cpu")

for line in sys.stdin:
    trial = json.loads(line)
    start = time.perf_counter()
    vectors = model.encode(trial["texts"], batch_size=trial["batchSize"], show_progress_bar=False)
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "vectors": vectors.tolist()}), flush=True)
