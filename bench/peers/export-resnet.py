"""Exports a checkpoint of ResNet to one ONNX file."""

import sys

import torch
from transformers import AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained(sys.argv[1]).eval()
example = (torch.zeros(1, 3, 224, 224),)
torch.onnx.export(model, example, sys.argv[2], input_names=["pixel_values"], output_names=["logits"], dynamo=False)
