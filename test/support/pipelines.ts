// The tiny pipelines of scripts/record-pipelines.py, as the folders that publishers make.
import fs from 'node:fs';
import path from 'node:path';
import { fromBinary, toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema, type ModelProto } from 'onnx-buf';
import { makeNode } from '../../src/main/models/nodes.ts';
import { ROOT } from './folders.ts';
import { tinyCheckpoint } from './tiny-checkpoint.ts';

export const PIPELINES = path.join(ROOT, 'test/fixtures/pipelines');
export const { forms: FORMS } = JSON.parse(
  fs.readFileSync(path.join(PIPELINES, 'recorded.json'), 'utf8'),
);

export const partsOf = (config) => Object.assign({}, ...config.model.decoder.pipeline);

export function tokenizerFiles() {
  return Object.fromEntries(
    Object.entries(tinyCheckpoint()).filter(([name]) => /^(tokenizer|chat_template)/.test(name)),
  );
}

/** `edit` may change the config's decoder. */
export function pipelineFiles(
  form = 'olive',
  edit = (decoder, parts): unknown => [decoder, parts],
) {
  const config = structuredClone(FORMS[form].config);
  const graphs = Object.values<{ filename: string }>(partsOf(config)).map(({ filename }) => [
    filename,
    fs.readFileSync(path.join(PIPELINES, filename)),
  ]);
  edit(config.model.decoder, partsOf(config));
  return { ...Object.fromEntries(graphs), ...tokenizerFiles(), 'genai_config.json': config };
}

export function editedGraph(bytes: Uint8Array, edit: (model: ModelProto) => unknown) {
  const model = fromBinary(ModelProtoSchema, bytes);
  edit(model);
  return toBinary(ModelProtoSchema, model);
}

/** A graph with the same inputs and outputs, whose work is all in a file of compiled code. */
export function wrapped(bytes: Uint8Array, source: string, file: string, more = {}) {
  return editedGraph(bytes, ({ graph }) => {
    const [inputs, outputs] = [graph.input, graph.output].map((all) => all.map(({ name }) => name));
    const attributes = { embed_mode: 0n, ep_cache_context: file, source, ...more };
    graph.node = [makeNode('com.microsoft:EPContext', inputs, outputs, attributes)];
    [graph.initializer, graph.valueInfo] = [[], []];
  });
}

export const LAYER_GRAPHS = ['context_0', 'context_1', 'iterator_0', 'iterator_1'].map(
  (name) => `${name}.onnx`,
);

/** Olive's form for Qualcomm's NPU, with made-up compiled code. */
export function qualcommFiles(code = 'context.bin') {
  const files = pipelineFiles('olive', (_, parts) => {
    parts.context_0.session_options = {
      provider_options: [{ qnn: { backend_path: 'QnnHtp.dll' } }],
    };
  });
  for (const name of LAYER_GRAPHS) files[name] = wrapped(files[name], 'QNNExecutionProvider', code);
  return { ...files, 'context.bin': Buffer.from('compiled code') };
}

/** Olive's form for Intel's NPU. It has the weights, and so the answers, of the form "free". */
export function intelFiles() {
  const config = structuredClone(FORMS.free.config);
  const load_config = '{"NPU":{"MAX_PROMPT_LEN":"56"}}';
  const OpenVINO = { device_type: 'NPU', enable_causallm: 'True', load_config };
  config.model.type = 'llama';
  Object.assign(config.model.decoder, {
    ...{ filename: 'openvino_model.onnx', pipeline: undefined },
    session_options: { provider_options: [{ OpenVINO }] },
  });
  const names = ['onnx', 'xml', 'bin'].map((type) => `openvino_model.${type}`);
  const files = names.map((name) => [name, fs.readFileSync(path.join(PIPELINES, name))]);
  return { ...Object.fromEntries(files), ...tokenizerFiles(), 'genai_config.json': config };
}
