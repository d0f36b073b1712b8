"""Writes transformers' float32 logits: reference-logits.py CHECKPOINT '[{"tokens": …, "file": …}]'."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.inference_mode():
    for request in json.loads(sys.argv[2]):
        model(torch.tensor([request["tokens"]])).logits.numpy().tofile(request["file"])
