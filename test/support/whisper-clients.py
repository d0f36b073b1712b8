"""Transcribes a recording with transformers, and through OpenAI's and Hugging Face's clients. Prints the texts as JSON.

    whisper-clients.py URL REPOSITORY RECORDING.wav
"""

import json
import sys

import soundfile
import transformers
from huggingface_hub import InferenceClient
from openai import OpenAI

url, repository, file = sys.argv[1:]
samples, rate = soundfile.read(file, dtype="float32")
pipeline = transformers.pipeline("automatic-speech-recognition", repository, dtype="float32")
audio = OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0).audio
hub = InferenceClient(model=f"{url}/v1/tasks/{repository}", api_key="unused")


def reference(**options) -> dict:
    greedy = {"num_beams": 1, "task": "transcribe"}
    return pipeline({"raw": samples, "sampling_rate": rate}, generate_kwargs=greedy, **options)


with open(file, "rb") as recording:
    upload = ("speech.wav", recording.read())
timed = hub.automatic_speech_recognition(file, extra_body={"return_timestamps": True})
verbose = audio.transcriptions.create(model="whisper-1", file=upload, response_format="verbose_json")
answers = {
    "plain": reference()["text"],
    "chunks": reference(return_timestamps=True)["chunks"],
    "hub": hub.automatic_speech_recognition(file).text,
    "hub_chunks": [{"text": chunk.text, "timestamp": chunk.timestamp} for chunk in timed.chunks],
    "openai": audio.transcriptions.create(model="whisper-1", file=upload).text,
    "openai_chunks": [{"text": segment.text, "timestamp": [segment.start, segment.end]} for segment in verbose.segments],
}
print(json.dumps(answers))
