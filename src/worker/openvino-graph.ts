// Intel publishes a model as OpenVINO's own files, an .xml and a .bin, with an ONNX graph that only points to them.
import fs from 'node:fs';
import path from 'node:path';
import { fromBinary, toBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { IR_WEIGHTS } from '../shared/precompiled.ts';
import type { SessionSettings } from './runtime/open-session.ts';

/** How OpenVINO is to open a precompiled graph. */
export function forOpenVino(
  graph: string | Uint8Array,
  settings: SessionSettings,
): [string | Uint8Array, SessionSettings] {
  const { request } = settings;
  const { weights_dir: store, compiled_dir: folder, decoder } = request;
  const file = typeof graph !== 'string' && store && folder && layOut(graph, store, folder);
  const device = settings.device.info.type.toUpperCase();
  const keepsCache = decoder?.pipeline?.cache === 'provider';
  const config = {
    // It compiles an IR at each load, unless it finds its own result here. Its CPU's can't be trusted.
    ...(file && device !== 'CPU' && { CACHE_DIR: path.join(folder, 'cache') }),
    // Any text may come again as a prompt, and an NPU takes only 1,024 tokens of one unless it is told.
    ...(keepsCache && device === 'NPU' && { MAX_PROMPT_LEN: String(decoder.context) }),
  };
  const options = {
    load_config: JSON.stringify({ [device]: config }),
    ...(keepsCache && { enable_causallm: 'True' }),
    ...request.provider_options,
  };
  const own = { ...request, provider_options: options, ...(file && { weights_dir: null }) };
  return [file || graph, { ...settings, request: own }];
}

/** The provider finds an IR only under the graph's own name. Undefined if the graph wraps none. */
function layOut(graph: Uint8Array, store: string, folder: string): string | undefined {
  const model = fromBinary(ModelProtoSchema, graph);
  const [node] = model.graph?.node ?? [];
  const [code, weights] = ['ep_cache_context', IR_WEIGHTS].map((wanted) =>
    node?.attribute.find(({ name }) => name === wanted),
  );
  if (!node || !code || !weights) return undefined;
  const hashOf = ({ s }: typeof code): string => path.basename(Buffer.from(s).toString());
  const stem = hashOf(code);
  fs.mkdirSync(folder, { recursive: true });
  link(path.join(store, stem), path.join(folder, `${stem}.xml`));
  link(path.join(store, hashOf(weights)), path.join(folder, `${stem}.bin`));
  code.s = Buffer.from(`${stem}.xml`);
  node.attribute = node.attribute.filter((attribute) => attribute !== weights);
  const file = path.join(folder, `${stem}.onnx`);
  fs.writeFileSync(file, toBinary(ModelProtoSchema, model));
  return file;
}

/** A new link changes a file's times, for which the host hashes it again. So one that is right stays. */
function link(stored: string, name: string): void {
  const inodeOf = (file: string): bigint | undefined =>
    fs.statSync(file, { bigint: true, throwIfNoEntry: false })?.ino;
  if (inodeOf(name) === inodeOf(stored)) return;
  fs.rmSync(name, { force: true });
  try {
    fs.linkSync(stored, name);
  } catch {
    // exFAT has no hard links.
    fs.copyFileSync(stored, name);
  }
}
