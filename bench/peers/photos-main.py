"""A Python program that classifies photos with ONNX Runtime and Pillow, as transformers prepares them.

It answers each trial, a line of JSON, with its time and each photo's best class.
"""

import json
import pathlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

options = json.loads(sys.argv[1])
sys.path.insert(0, options["packages"])

import numpy
import onnxruntime
from PIL import Image, ImageOps

MEAN, STD = numpy.float32([0.485, 0.456, 0.406]), numpy.float32([0.229, 0.224, 0.225])
EDGE, CROP = 256, 224
threads = options["threads"]


def open_session(own_threads):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = own_threads
    return onnxruntime.InferenceSession(options["model"], settings, providers=["CPUExecutionProvider"])


def classify(session, file):
    photo = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    width, height = (int(EDGE * side / min(photo.size)) for side in photo.size)
    left, top = (width - CROP) // 2, (height - CROP) // 2
    photo = photo.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + CROP, top + CROP))
    pixels = (numpy.asarray(photo, numpy.float32) / 255 - MEAN) / STD
    return int(session.run(None, {"pixel_values": pixels.transpose(2, 0, 1)[None]})[0].argmax())


shared, single = open_session(threads), open_session(1)

for line in sys.stdin:
    trial = json.loads(line)
    start = time.perf_counter()
    files = sorted(pathlib.Path(trial["folder"]).iterdir())
    if trial["isPool"]:
        with ThreadPoolExecutor(threads) as pool:
            classes = list(pool.map(lambda file: classify(single, file), files))
    else:
        classes = [classify(shared, file) for file in files]
    print(json.dumps({"seconds": time.perf_counter() - start, "classes": classes}), flush=True)
