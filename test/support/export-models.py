"""Makes ONNX models with the exporters that people use: export-models.py LAYOUT FOLDER."""

import pathlib
import shutil
import subprocess
import sys

import onnx

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def optimum(folder, source=SMOLLM, task="text-generation-with-past", **options):
    from optimum.exporters.onnx import main_export

    main_export(source, folder, task=task, do_validation=False, **options)


def merged(folder):
    optimum(folder, legacy=True)


def resnet(folder):
    optimum(folder, "microsoft/resnet-50", "image-classification")


def genai(folder):
    """A folder for each variant, as Microsoft publishes them."""
    from huggingface_hub import snapshot_download

    checkpoint = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors"])
    for precision in ("int4", "fp32"):
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", checkpoint, "-e", "cpu"]
        target = folder / "cpu_and_mobile" / f"cpu-{precision}"
        subprocess.run([*builder, "-p", precision, "-o", target, "-c", folder / "cache"], check=True)


def community(folder):
    """The layout of onnx-community and transformers.js, by their steps: Optimum, then ONNX Runtime's tools."""
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    def to_half(model):
        half = convert_float_to_float16(model, keep_io_types=["logits"], disable_shape_infer=True, op_block_list=[])
        OnnxModel(half).topological_sort()
        return half

    exported = folder.parent / "optimum"
    shutil.copytree(exported, folder, ignore=shutil.ignore_patterns("*.onnx"))
    graphs = folder / "onnx"
    graphs.mkdir()
    source = exported / "model.onnx"
    quantize_dynamic(source, graphs / "model_int8.onnx", weight_type=QuantType.QInt8)
    onnx.save(to_half(onnx.load(source)), graphs / "model_fp16.onnx")
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, graphs / "model_q4.onnx")
    onnx.save(to_half(quantizer.model.model), graphs / "model_q4f16.onnx")

    model = onnx.load(source)
    for index, weight in enumerate(weight for weight in model.graph.initializer if len(weight.raw_data) > 1024):
        onnx.external_data_helper.set_external_data(weight, "model.onnx_data" + ["", "_1", "_2"][index % 3])
    onnx.save(model, graphs / "model.onnx")


layouts = {layout.__name__: layout for layout in (optimum, merged, resnet, genai, community)}
layouts[sys.argv[1]](pathlib.Path(sys.argv[2]))
