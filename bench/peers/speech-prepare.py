"""Has a Piper voice read a text into speech.wav, and converts a Whisper for faster-whisper.

    speech-prepare.py FOLDER VOICE.onnx TEXT SECONDS WHISPER

It stops after the sentence with which the recording reaches SECONDS, and writes what it has read to speech.txt.
"""

import pathlib
import re
import sys
import wave

import onnxruntime
from ctranslate2.converters import TransformersConverter
from piper import PiperVoice

PAUSE_SECONDS = 0.3

folder, voice_file, text_file, seconds, checkpoint = sys.argv[1:]
# The voice draws noise. With a seed, each machine gets the same recording.
onnxruntime.set_seed(1)
voice, read = PiperVoice.load(voice_file), []
rate = voice.config.sample_rate
with wave.open(f"{folder}/speech.wav", "wb") as recording:
    recording.setparams((1, 2, rate, 0, "NONE", ""))
    for sentence in re.split(r"(?<=[.?!])\s+|\n+", pathlib.Path(text_file).read_text(encoding="utf-8").strip()):
        if recording.tell() >= float(seconds) * rate:
            break
        for chunk in voice.synthesize(sentence):
            recording.writeframes(chunk.audio_int16_bytes + bytes(2 * int(PAUSE_SECONDS * rate)))
        read.append(sentence)
pathlib.Path(folder, "speech.txt").write_text(" ".join(read), encoding="utf-8")

converter = TransformersConverter(checkpoint, copy_files=["tokenizer.json", "preprocessor_config.json"])
converter.convert(f"{folder}/converted", quantization="int8")
