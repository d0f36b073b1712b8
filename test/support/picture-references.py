"""Writes into a folder: photos, as they come and as people save them, and transformers' answers for them."""

import json
import pathlib
import shutil
import sys

import skimage.data
from PIL import Image
from transformers import pipeline
from transformers.image_utils import load_image

folder = pathlib.Path(sys.argv[1])
folder.mkdir(parents=True)
data = pathlib.Path(skimage.data.__file__).parent
# camera.png is grey, and rocket.jpg has a colour profile.
for name in ["chelsea.png", "coffee.png", "astronaut.png", "camera.png", "rocket.jpg"]:
    shutil.copy(data / name, folder)
cat = Image.open(data / "chelsea.png")
cat.save(folder / "cat.webp")
cat.quantize().save(folder / "cat-palette.png")
cat.convert("CMYK").save(folder / "cat-cmyk.jpg", icc_profile=None)
exif = Image.Exif()
exif[0x0112] = 6
coffee = Image.open(data / "coffee.png")
coffee.rotate(90, expand=True).save(folder / "coffee-turned.jpg", exif=exif, quality=90)
coffee.resize((4032, 2688)).rotate(90, expand=True).save(folder / "coffee-large.jpg", exif=exif, quality=90)

photos = sorted(path.name for path in folder.iterdir())
answers = {}
for model in ["google/vit-base-patch16-224", "microsoft/resnet-50"]:
    classify = pipeline("image-classification", model)
    answers[model] = {name: classify(str(folder / name), top_k=10) for name in photos}

# DETR takes seconds for a picture.
photo = load_image(str(folder / "coffee-turned.jpg"))
found = pipeline("object-detection", "facebook/detr-resnet-50")(photo)
for item in found:
    left, top, right, bottom = item["box"].values()
    crop = photo.crop((max(left, 0), max(top, 0), min(right, photo.width), min(bottom, photo.height)))
    item["labels"] = classify(crop, top_k=10)
answers["found"] = sorted(found, key=lambda item: -item["score"])
(folder / "answers.json").write_text(json.dumps(answers))
