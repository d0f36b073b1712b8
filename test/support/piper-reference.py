"""Prints piper-tts's phonemes for some texts, and writes its sound for one.

Usage: piper-reference.py VOICE.onnx OUTPUT.wav TEXT JSON, where JSON lists [language, text] pairs.
"""

import json
import sys
import wave

from piper import PiperVoice
from piper.phonemize_espeak import EspeakPhonemizer

voice_file, output, text, cases = sys.argv[1:]
with wave.open(output, "wb") as file:
    PiperVoice.load(voice_file).synthesize_wav(text, file)
phonemizer = EspeakPhonemizer()
sentences = [phonemizer.phonemize(language, case) for language, case in json.loads(cases)]
print(json.dumps([["".join(one) for one in case if one] for case in sentences]))
