"""Exports DETR into a folder, as the command in docs/models.md does."""

import sys

from optimum.exporters.onnx import main_export

main_export("facebook/detr-resnet-50", sys.argv[1], task="object-detection", do_validation=False)
