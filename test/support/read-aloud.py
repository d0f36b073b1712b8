"""Has a Piper voice read a text, the same way each time, into a WAV file of 16 kHz.

    read-aloud.py VOICE.onnx TEXT FILE.wav
"""

import sys

import numpy
import onnxruntime
import soundfile
from piper import PiperVoice
from scipy.signal import resample_poly

voice_file, text, file = sys.argv[1:]
onnxruntime.set_seed(1)
voice = PiperVoice.load(voice_file)
samples = numpy.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)])
soundfile.write(file, 0.8 * resample_poly(samples, 16_000, voice.config.sample_rate), 16_000)
