"""Writes test/fixtures/pipelines: a tiny random decoder in each form of pipeline, and onnxruntime-genai's answers.

It needs the packages onnx, onnxruntime-genai and openvino.
"""

import json
import pathlib
import shutil
import tempfile

import numpy as np
import onnx
import onnxruntime_genai as genai
import openvino
from onnx import TensorProto, helper, numpy_helper
from openvino import opset13 as ops
from openvino.op.util import Variable, VariableInfo

FOLDER = pathlib.Path(__file__).parent.parent / "test/fixtures/pipelines"
VOCABULARY, HIDDEN, HEADS, SIZE, LAYERS, CONTEXT, WINDOW, PAD = 260, 32, 2, 16, 2, 60, 8, 259
FLOAT, INT32, UINT8 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.UINT8

random = np.random.default_rng(0)
angles = np.arange(CONTEXT)[:, None] * 100.0 ** -np.linspace(0, 1, SIZE // 2)
WEIGHTS = {
    "table": random.normal(size=(VOCABULARY, HIDDEN)),
    "head": random.normal(size=(HIDDEN, VOCABULARY)) / 4,
    "places": random.normal(size=(CONTEXT, HIDDEN)),
    "cos": np.cos(angles),
    "sin": np.sin(angles),
    **{f"{name}{layer}": random.normal(size=(HIDDEN, HIDDEN)) / 4 for name in "qkvo" for layer in range(LAYERS)},
}


class Graph:
    def __init__(self):
        self.nodes, self.inputs, self.outputs, self.constants, self.known = [], [], [], {}, []

    def input(self, name, kind, shape):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, value, name, kind, shape):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def constant(self, value, kind=np.float32):
        name = value if isinstance(value, str) else f"constant{len(self.constants)}"
        self.constants[name] = np.array(WEIGHTS[value] if isinstance(value, str) else value, kind)
        return name

    def add(self, operator, *inputs, **attributes):
        name = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def save(self, name, **run):
        weights = [numpy_helper.from_array(value, key) for key, value in self.constants.items()]
        graph = helper.make_graph(self.nodes, name, self.inputs, self.outputs, weights, value_info=self.known)
        sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=sets, ir_version=10), FOLDER / f"{name}.onnx")
        ports = {side: [port.name for port in getattr(self, side)] for side in ("inputs", "outputs")}
        return {name: {"filename": f"{name}.onnx", **ports, **run}}


def lookup(name, table, source, target):
    graph = Graph()
    rows = graph.add("Gather", graph.constant(table), graph.input(source, INT32, ["batch", "tokens"]))
    graph.output(rows, target, FLOAT, ["batch", "tokens", HIDDEN])
    return graph.save(name)


def head():
    graph = Graph()
    hidden = graph.input("hidden_out", FLOAT, ["batch", "tokens", HIDDEN])
    graph.output(graph.add("MatMul", hidden, graph.constant("head")), "logits", FLOAT, ["batch", "tokens", VOCABULARY])
    return graph.save("lm_head")


def fused_layers(name, tokens, layers, source, target, **run):
    """As Olive leaves them: GroupQueryAttention, which gets the text's length as inputs or from a mask."""
    graph, rows = Graph(), [1, tokens, HIDDEN]
    hidden = graph.input(source, FLOAT, rows)
    if isinstance(tokens, int):
        lengths = [graph.input("past_seq_len", INT32, [1, 1]), graph.input("total_seq_len", INT32, [])]
    else:
        mask = graph.input("attention_mask", INT32, [1, "total"])
        count = graph.add("ReduceSum", mask, graph.constant([1], np.int64))
        width = graph.add("Gather", graph.add("Shape", mask), graph.constant(1, np.int64))
        lengths = [graph.add("Sub", count, graph.constant(1, np.int32)), graph.add("Cast", width, to=INT32)]
    for layer in layers:
        projected = [graph.add("MatMul", hidden, graph.constant(f"{one}{layer}")) for one in "qkv"]
        roles = ("key", "value")
        past = [graph.input(f"past_key_values.{layer}.{one}", FLOAT, [1, HEADS, "past", SIZE]) for one in roles]
        made = [f"attended{layer}", *(f"present.{layer}.{one}" for one in roles)]
        inputs = [*projected, *past, *lengths, graph.constant("cos"), graph.constant("sin")]
        sizes = {"num_heads": HEADS, "kv_num_heads": HEADS, "do_rotary": 1}
        graph.nodes.append(helper.make_node("GroupQueryAttention", inputs, made, made[0], domain="com.microsoft", **sizes))
        graph.known.append(helper.make_tensor_value_info(made[0], FLOAT, rows))
        graph.outputs += [helper.make_tensor_value_info(one, FLOAT, [1, HEADS, "total", SIZE]) for one in made[1:]]
        hidden = graph.add("Add", hidden, graph.add("MatMul", made[0], graph.constant(f"o{layer}")))
    graph.output(hidden, target, FLOAT, rows)
    return graph.save(name, **run)


def sliding_layers(name, tokens, **run):
    """As Qualcomm's own tools make them: plain attention over a cache of bytes, and the head in the same graph."""
    graph, rows, held = Graph(), [1, tokens, HIDDEN], CONTEXT - tokens
    hidden = graph.add("Add", graph.input("hidden_in", FLOAT, rows), graph.input("placed", FLOAT, rows))
    seen = graph.add("Cast", graph.input("attention_mask", INT32, [1, CONTEXT]), to=FLOAT)
    seen = graph.add("Mul", seen, graph.constant(np.tri(tokens, CONTEXT, held)))
    bias = graph.add("Mul", graph.add("Sub", seen, graph.constant(1)), graph.constant(1e4))
    scale = [graph.constant(1 / 12), graph.constant(128, np.uint8)]
    for layer in range(LAYERS):

        def by_heads(matrix, order):
            product = graph.add("MatMul", hidden, graph.constant(f"{matrix}{layer}"))
            return graph.add("Transpose", graph.add("Reshape", product, graph.constant([1, tokens, HEADS, SIZE], np.int64)), perm=order)

        def cached(role, order, axis):
            shape = lambda count: [HEADS, 1, SIZE, count] if axis == 3 else [HEADS, 1, count, SIZE]
            own = graph.add("QuantizeLinear", by_heads(role[0], order), *scale)
            graph.output(own, f"past_{role}_{layer}_out", UINT8, shape(tokens))
            whole = graph.add("Concat", graph.input(f"past_{role}_{layer}_in", UINT8, shape(held)), own, axis=axis)
            return graph.add("DequantizeLinear", whole, *scale)

        scores = graph.add("MatMul", by_heads("q", [2, 0, 1, 3]), cached("key", [2, 0, 3, 1], 3))
        shares = graph.add("Softmax", graph.add("Add", graph.add("Mul", scores, graph.constant(1 / 16)), bias))
        mixed = graph.add("Transpose", graph.add("MatMul", shares, cached("value", [2, 0, 1, 3], 2)), perm=[1, 2, 0, 3])
        mixed = graph.add("Reshape", mixed, graph.constant(rows, np.int64))
        hidden = graph.add("Add", hidden, graph.add("MatMul", mixed, graph.constant(f"o{layer}")))
    graph.output(graph.add("MatMul", hidden, graph.constant("head")), "logits", FLOAT, [1, tokens, VOCABULARY])
    return graph.save(name, **run)


def intel_model():
    """The form "free" as Intel publishes a model: a stateful OpenVINO IR, and a graph that points to it."""
    graph = Graph()
    names = ("input_ids", "attention_mask", "position_ids")
    ids, mask, positions = inputs = [ops.parameter([-1, -1], np.int64, name=one) for one in names]
    inputs.append(beam := ops.parameter([-1], np.int32, name="beam_idx"))
    for one in inputs:
        one.output(0).set_names({one.friendly_name})
        graph.input(one.friendly_name, *((INT32, ["batch"]) if one is beam else (TensorProto.INT64, ["batch", f"{one.friendly_name}_1"])))
    weight = lambda name: ops.constant(WEIGHTS[name].astype(np.float32))
    product = lambda left, right: ops.matmul(left, right, False, False)
    cos, sin = (ops.unsqueeze(ops.gather(weight(one), positions, 0), 1) for one in ("cos", "sin"))
    places = ops.subtract(ops.cumsum(mask, 1), np.int64(1))
    ahead = ops.greater(ops.unsqueeze(places, [1, 2]), ops.unsqueeze(positions, [1, 3]))
    bias = ops.multiply(ops.convert(ahead, "f32"), np.float32(-1e4))
    hidden, sinks = ops.gather(weight("table"), ids, 0), []

    def rotated(rows):
        first, second = ops.split(rows, 3, 2).outputs()
        halves = [ops.subtract(ops.multiply(first, cos), ops.multiply(second, sin)), ops.add(ops.multiply(second, cos), ops.multiply(first, sin))]
        return ops.concat(halves, 3)

    def cached(name, own):
        info = VariableInfo()
        info.data_shape, info.data_type, info.variable_id = openvino.PartialShape([-1, HEADS, -1, SIZE]), openvino.Type.f32, name
        variable = Variable(info)
        empty = ops.broadcast(np.float32(0), ops.concat([ops.shape_of(beam), ops.constant([HEADS, 0, SIZE], np.int64)], 0))
        whole = ops.concat([ops.gather(ops.read_value(empty, variable), beam, 0), own], 2)
        sinks.append(ops.assign(whole, variable))
        return whole

    for layer in range(LAYERS):
        by_heads = lambda one: ops.transpose(ops.reshape(product(hidden, weight(f"{one}{layer}")), [0, 0, HEADS, SIZE], True), [0, 2, 1, 3])
        scores = ops.matmul(rotated(by_heads("q")), cached(f"key{layer}", rotated(by_heads("k"))), False, True)
        shares = ops.softmax(ops.add(ops.multiply(scores, np.float32(SIZE**-0.5)), bias), 3)
        mixed = ops.transpose(product(shares, cached(f"value{layer}", by_heads("v"))), [0, 2, 1, 3])
        hidden = ops.add(hidden, product(ops.reshape(mixed, [0, 0, HIDDEN], True), weight(f"o{layer}")))
    logits = product(hidden, weight("head"))
    logits.output(0).set_names({"logits"})
    openvino.save_model(openvino.Model([ops.result(logits)], sinks, inputs), FOLDER / "openvino_model.xml", compress_to_fp16=False)
    source = {"source": "OpenVINOExecutionProvider", "DeviceClass": "NPU", "main_context": 1}
    wrapper = {"domain": "com.microsoft", "embed_mode": 0, "ep_cache_context": "openvino_model.xml", **source}
    graph.nodes.append(helper.make_node("EPContext", [*names, "beam_idx"], ["logits"], "ContextNode", **wrapper))
    graph.outputs.append(helper.make_tensor_value_info("logits", FLOAT, ["batch", "rows", VOCABULARY]))
    graph.save("openvino_model")


def config(parts, shares_buffer=True, **decoder):
    sizes = {"head_size": SIZE, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    tokens = {"bos_token_id": PAD, "eos_token_id": PAD, "pad_token_id": PAD, "vocab_size": VOCABULARY}
    decoder = {"session_options": {"provider_options": []}, **sizes, **heads, **decoder, "pipeline": parts}
    return {
        "model": {"type": "decoder-pipeline", "context_length": CONTEXT, **tokens, "decoder": decoder},
        "search": {"max_length": CONTEXT, "past_present_share_buffer": shares_buffer},
    }


def answers(settings):
    """Greedy tokens for prompts that end inside, at and after a window. The best token leads by 0.05 at each step."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
        pathlib.Path(folder, "genai_config.json").write_text(json.dumps(settings))
        model = genai.Model(folder)
    for length in (3, 8, 21, 41):
        while True:
            prompt, chosen, leads = random.integers(0, 256, length).tolist(), [], []
            generator = genai.Generator(model, genai.GeneratorParams(model))
            generator.append_tokens(np.array(prompt, np.int32))
            while len(chosen) < 12 and not generator.is_done():
                second, best = np.sort(generator.get_logits().ravel())[-2:]
                generator.generate_next_token()
                chosen.append(int(generator.get_next_tokens()[0]))
                leads.append(best - second)
            if min(leads) > 0.05 and len(set(chosen)) > 3 and max(chosen) < 256:
                yield {"prompt_ids": prompt, "output_ids": chosen}
                break


shutil.rmtree(FOLDER, ignore_errors=True)
FOLDER.mkdir()
ON_PROMPT, ON_TOKEN = {"run_on_token_gen": False}, {"run_on_prompt": False}
embeddings, lm_head = lookup("embeddings", "table", "input_ids", "hidden_in"), head()
split = {}
for group, count, phase in (("context", WINDOW, ON_PROMPT), ("iterator", 1, ON_TOKEN)):
    split |= fused_layers(f"{group}_0", count, [0], "hidden_in", "hidden_between", **phase)
    split |= fused_layers(f"{group}_1", count, [1], "hidden_between", "hidden_out", **phase)
places = lookup("positions", "places", "position_ids", "position_rows")
places["positions"]["output_names_forwarder"] = {"position_rows": "placed"}
forms = {
    "olive": config(
        [embeddings | split | lm_head],
        inputs={"past_sequence_length": "past_seq_len", "total_sequence_length": "total_seq_len"},
        sliding_window={"window_size": WINDOW, "pad_value": 0, "alignment": "left", "slide_key_value_cache": False},
    ),
    "sliding": config(
        [embeddings, places, sliding_layers("prompt", WINDOW, **ON_PROMPT), sliding_layers("token", 1, **ON_TOKEN)],
        inputs={"past_key_names": "past_key_%d_in", "past_value_names": "past_value_%d_in"},
        outputs={"present_key_names": "past_key_%d_out", "present_value_names": "past_value_%d_out"},
        sliding_window={"window_size": WINDOW, "pad_value": 128},
    ),
    "free": config([embeddings, fused_layers("layers", "tokens", [0, 1], "hidden_in", "hidden_out"), lm_head], False),
}
intel_model()
recorded = {name: {"config": settings, "answers": list(answers(settings))} for name, settings in forms.items()}
(FOLDER / "recorded.json").write_text(json.dumps({"onnxruntime_genai": genai.__version__, "forms": recorded}) + "\n")
