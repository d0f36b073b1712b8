"""Splits an onnxruntime-genai export as Olive does for an NPU, and records genai's answers: split-pipeline.py EXPORT FOLDER."""

import json
import pathlib
import shutil
import sys

import numpy as np
import onnx
import onnxruntime_genai as genai
from onnx import TensorProto, helper

WINDOW, CONTEXT = 64, 512
QUESTIONS = [
    "What is the capital of France?",
    "Here are some words: " + "apple, river, stone, cloud, tiger, " * 12 + "and lamp. Which of them is an animal?",
]

source, folder = map(pathlib.Path, sys.argv[1:])
shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.onnx"))
model = onnx.load(source / "model.onnx", load_external_data=False)
graph = model.graph
for node in graph.node:
    if node.op_type == "GroupQueryAttention":
        node.input[5], node.input[6] = "past_seq_len", "total_seq_len"
lengths = [helper.make_tensor_value_info("past_seq_len", TensorProto.INT32, [1, 1]), helper.make_tensor_value_info("total_seq_len", TensorProto.INT32, [])]
declared = {value.name: value for value in [*graph.value_info, *graph.input, *graph.output, *lengths]}


def part(name, start, outputs, tokens=None, **run):
    """Saves the nodes between a tensor and some outputs, with the weights left in their file."""
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output) - {start}:
            nodes.insert(0, node)
            needed.update(node.input)
    inputs = [start, *(value.name for value in [*graph.input, *lengths] if value.name in needed - {start})]
    weights = [weight for weight in graph.initializer if weight.name in needed]
    own = helper.make_graph(nodes, name, [declared[one] for one in inputs], [declared[one] for one in outputs], weights)
    for size in (size for value in [*own.input, *own.output] for size in value.type.tensor_type.shape.dim):
        if tokens and size.dim_param in ("batch_size", "sequence_length"):
            size.dim_value = 1 if size.dim_param == "batch_size" else tokens
    onnx.save(helper.make_model(own, opset_imports=model.opset_import, ir_version=model.ir_version), folder / f"{name}.onnx")
    return {name: {"filename": f"{name}.onnx", "inputs": inputs, "outputs": outputs, **run}}


embedded = next(node.output[0] for node in graph.node if "input_ids" in node.input)
normed = next(node.input[0] for node in graph.node if "logits" in node.output)
made = [normed, *(value.name for value in graph.output if value.name != "logits")]
config = json.loads((folder / "genai_config.json").read_text())
config["model"] |= {"type": "decoder-pipeline", "context_length": CONTEXT, "pad_token_id": 16}
config["search"] |= {"max_length": CONTEXT, "past_present_share_buffer": True, "do_sample": False}
decoder = config["model"]["decoder"]
del decoder["filename"]
decoder["inputs"] |= {"past_sequence_length": "past_seq_len", "total_sequence_length": "total_seq_len"}
decoder["sliding_window"] = {"window_size": WINDOW, "pad_value": 0, "alignment": "left", "slide_key_value_cache": False}
decoder["pipeline"] = [
    part("embeddings", "input_ids", [embedded])
    | part("context", embedded, made, WINDOW, run_on_token_gen=False)
    | part("iterator", embedded, made, 1, run_on_prompt=False)
    | part("lm_head", normed, ["logits"])
]
(folder / "genai_config.json").write_text(json.dumps(config, indent=4))

pipeline = genai.Model(str(folder))
tokenizer = genai.Tokenizer(pipeline)
answers = []
for question in QUESTIONS:
    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": question}]), add_generation_prompt=True))
    generator, chosen = genai.Generator(pipeline, genai.GeneratorParams(pipeline)), []
    generator.append_tokens(prompt)
    while len(chosen) < 16 and not generator.is_done():
        second, best = np.sort(generator.get_logits().ravel())[-2:]
        if best - second <= 0.01:
            break
        generator.generate_next_token()
        chosen.append(int(generator.get_next_tokens()[0]))
    answers.append({"question": question, "prompt_ids": prompt.tolist(), "output_ids": chosen, "text": tokenizer.decode(chosen)})
(folder / "answers.txt").write_text(json.dumps(answers))
