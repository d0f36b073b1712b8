"""Records how transformers' image processors, and timm, prepare made-up pictures.

    python scripts/record-pictures.py

It needs the packages of test/support/reference-requirements.txt. test/preparing-pictures.test.ts
draws the same pictures, and compares with test/fixtures/prepared-pictures.json.
"""

import json
import pathlib
import tempfile

import numpy
import timm.data
from PIL import Image
from transformers import AutoImageProcessor

SIZES = [(131, 97), (45, 203), (20, 20)]
SAMPLES = 16


def named(name, **settings):
    return {"image_processor_type": f"{name}ImageProcessor", **settings}


PROCESSORS = [
    named("ViT"),
    named("ViT", size={"height": 24, "width": 40}, resample=3, image_mean=0.25, image_std=[0.5, 0.25, 1]),
    named("ViT", size={"max_height": 50, "max_width": 60}, do_pad=True, pad_size={"height": 64, "width": 64}),
    named("ViT", do_resize=False, do_center_crop=True, crop_size=51, do_rescale=False, do_normalize=False),
    {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 56, "crop_pct": 0.875},
    named("ConvNext"),
    *(named(name) for name in "DeiT Beit Siglip CLIP Bit MobileNetV1 MobileNetV2 MobileViT".split()),
    *(named(name) for name in "PoolFormer Levit EfficientNet RTDetr".split()),
    named("EfficientNet", size={"height": 32, "width": 32}, rescale_offset=True, rescale_factor=1 / 127.5),
    named("Detr", size={"shortest_edge": 80, "longest_edge": 133}),
    named("ConditionalDetr", size=60, max_size=90),
    named("DeformableDetr", size={"shortest_edge": 45, "longest_edge": 203}),
    named("Yolos", size={"shortest_edge": 100, "longest_edge": 170}),
]
TIMM = {"input_size": [3, 48, 48], "interpolation": "bicubic", "crop_pct": 0.95, "crop_mode": "center"}


def picture(width, height):
    y, x, colour = numpy.indices((height, width, 3))
    return Image.fromarray(((x * x * 3 + y * 29 + x * y * (colour + 1)) % 256).astype("uint8"))


def summary(tensor):
    values = tensor.flatten()
    samples = [round(float(values[index * 104729 % len(values)]), 3) for index in range(1, SAMPLES + 1)]
    return {"shape": list(tensor.shape), "samples": samples}


def through_transformers(settings):
    with tempfile.TemporaryDirectory() as folder:
        (pathlib.Path(folder) / "preprocessor_config.json").write_text(json.dumps(settings))
        processor = AutoImageProcessor.from_pretrained(folder)
    return [summary(processor(picture(*size), return_tensors="pt")["pixel_values"]) for size in SIZES]


transform = timm.data.create_transform(**TIMM)
cases = [{"processor": settings, "prepared": through_transformers(settings)} for settings in PROCESSORS]
cases.append({"timm": TIMM, "prepared": [summary(transform(picture(*size))[None]) for size in SIZES]})
target = pathlib.Path(__file__).parent.parent / "test/fixtures/prepared-pictures.json"
target.write_text(json.dumps({"sizes": SIZES, "cases": cases}, separators=(",", ":")) + "\n")
