"""Asks a host with Hugging Face's client. Each call is a model, a method, a file and parameters."""

import json
import sys

from huggingface_hub import InferenceClient

url, calls = sys.argv[1], json.loads(sys.argv[2])
answers = [
    getattr(InferenceClient(model=f"{url}/v1/tasks/{model}"), method)(file, **parameters)
    for model, method, file, parameters in calls
]
print(json.dumps(answers))
