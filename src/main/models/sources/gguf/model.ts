// All that a GGUF model's headers say. Nothing here reads or downloads its weights, so whatever is
// wrong with a file is reported before the long work begins.
import { z } from 'zod';
import { codeOf, StagecoachError } from '../../../../shared/errors.ts';
import { partsOf } from '../../../../shared/gguf-names.ts';
import { at, sum } from '../../../../shared/lists.ts';
import { elementCount } from '../../../../shared/tensor.ts';
import { architectureOf, type Architecture } from '../../families/architecture.ts';
import { MAX_HEAD_SIZE } from '../../families/family.ts';
import type { Settings, TensorRules } from '../../families/gguf.ts';
import { tensorsRead } from '../../layers/decoder.ts';
import { GGUF_TYPES, type SourceType } from '../../weights/source-tensor.ts';
import type { ModelFiles } from '../model-files.ts';
import { configOfGguf, FACTORS, familyOfGguf, inTermsOf } from './config.ts';
import { isReadable } from './ggml-types.ts';
import { damagedGguf, MAX_TENSORS, readGgufHeader } from './header.ts';
import type { GgufHeader, GgufTensor } from './header.ts';
import { OTHER_FILE, textOf, valueOf } from './metadata.ts';
import { floatsOf, placeTensor, storedNameOf, unneededPart, type PlacedTensor } from './tensors.ts';
import { tokenizerOfGguf } from './tokenizer.ts';

/** One file of a model. */
export interface GgufPart {
  readonly name: string;
  readonly tensors: readonly (PlacedTensor & { readonly type: SourceType })[];
  /** The parts of the model that it also holds, and that text doesn't need. */
  readonly unneeded: readonly string[];
}

export interface GgufModel {
  /** Of its first file, which has the metadata. */
  readonly header: GgufHeader;
  readonly parts: readonly GgufPart[];
  /** Its config.json. */
  readonly config: Settings;
  readonly architecture: Architecture;
  /** Makes tokenizer.json and the files that go with it, by their names. */
  readonly tokenizerFiles: () => Record<string, object>;
}

/** A tensor's type is the only thing wrong with a file, so another variant of the model may work. */
export class UnsupportedType extends StagecoachError {}

/** The file is an adapter, which sources/lora/ reads. */
export class GgufAdapter extends StagecoachError {
  constructor(readonly header: GgufHeader) {
    const message = `"${header.name}" is an adapter, and not a whole model.`;
    super('weight_format_unsupported', message, 'Add it by its own path.');
  }
}

/** `file` may be any part of a split model. Throws what an import of it would. */
export async function openGguf(files: ModelFiles, file: string): Promise<GgufModel> {
  const names = partsOf(file);
  try {
    const headers: GgufHeader[] = [];
    for (const name of names) {
      headers.push(await readGgufHeader(files, name));
      checkSplit(headers, names.length);
    }
    return await modelOf(files, headers);
  } catch (error) {
    // What has been downloaded is of no use, and if it was damaged on its way, it must not be resumed.
    if (codeOf(error) !== 'download_failed' && codeOf(error) !== 'disk_full')
      for (const name of names) files.discard(name);
    throw error;
  }
}

/** Checks the last of the headers that have been read so far. */
function checkSplit(headers: readonly GgufHeader[], partCount: number): void {
  const header = at(headers, headers.length - 1);
  const read = (key: string): number | undefined => valueOf(header, `split.${key}`, z.int());
  // A file that was merged from parts has a count of 0.
  const [number, count] = [(read('no') ?? 0) + 1, Math.max(read('count') ?? 1, 1)];
  if (number !== headers.length || count !== partCount) {
    throw new StagecoachError(
      'file_unreadable',
      `"${header.name}" is part ${number} of ${count}, and its name doesn't say so.`,
      'Give the parts their published names, which end like -00001-of-00002.gguf, and put them in one folder.',
    );
  }
  const held = sum(headers.map(({ tensors }) => tensors.length));
  const listed = partCount > 1 && number === count ? (read('tensors.count') ?? held) : held;
  if (held > MAX_TENSORS) throw damagedGguf(header.name, `it has over ${MAX_TENSORS} tensors`);
  if (held !== listed)
    throw damagedGguf(header.name, `its parts have ${held} tensors, and it says ${listed}`);
}

async function modelOf(files: ModelFiles, headers: readonly GgufHeader[]): Promise<GgufModel> {
  const header = at(headers, 0);
  refuseCompanion(header);
  const family = familyOfGguf(header);
  const stored = headers.flatMap(({ tensors }) => tensors);
  const config = configOfGguf(header, stored, await readFactors(files, headers));
  const architecture = inTermsOf(header, () => architectureOf(config));
  const parsed = architecture.config;
  const rules = family.gguf?.tensors?.(parsed) ?? {};
  const { graph } = architecture.describe('none');
  const blockCount = Number(header.get(`${textOf(header, 'general.architecture')}.block_count`));

  const unneededOf = ({ name }: GgufTensor): string[] =>
    unneededPart(name, parsed.num_hidden_layers, blockCount);
  const placed = headers.map(({ name, tensors }) => ({
    name,
    tensors: tensors
      .filter((tensor) => unneededOf(tensor).length === 0 && !FACTORS.test(tensor.name))
      .flatMap((tensor) => placeTensor(name, tensor, rules, graph.tensors)),
    unneeded: [...new Set(tensors.flatMap(unneededOf))],
  }));
  const all = placed.flatMap(({ tensors }) => tensors);
  const read = checkWhole(header, architecture, all, rules);
  const tokenizerFiles = tokenizerOfGguf(header, family.gguf, parsed.vocab_size ?? 0);
  const parts = placed.map((part) => ({
    ...part,
    tensors: part.tensors
      .filter(({ name }) => read.has(name))
      .map((tensor) => ({ ...tensor, type: typeOf(part.name, tensor.stored) })),
  }));
  return { header, parts, config, architecture, tokenizerFiles };
}

/** Files that are published beside a model, and are none themselves. */
function refuseCompanion(header: GgufHeader): void {
  if (textOf(header, 'general.type') === 'adapter') throw new GgufAdapter(header);
  const isClip = textOf(header, 'general.architecture') === 'clip';
  const what = new Map([
    [
      'mmproj',
      'the part of a model that sees or hears, which is added with the model that lies beside it',
    ],
    ['imatrix', "a quantiser's measurements of a model, and not the model"],
  ]).get(isClip ? 'mmproj' : textOf(header, 'general.type'));
  if (what === undefined) return;
  const remedy = "Add the model's own GGUF file.";
  throw new StagecoachError('weight_format_unsupported', `"${header.name}" is ${what}.`, remedy);
}

function typeOf(file: string, { name, type }: GgufTensor): SourceType {
  if (isReadable(type)) return type;
  throw new UnsupportedType(
    'weight_format_unsupported',
    `"${name}" in "${file}" is ${type}; Stagecoach reads ${Object.keys(GGUF_TYPES).join(', ')}.`,
    'Add another variant of the model, such as Q4_K_M.',
  );
}

/** The converter writes these tensors first, so on the hub they cost little more than the header. */
async function readFactors(
  files: ModelFiles,
  headers: readonly GgufHeader[],
): Promise<Map<string, number[]>> {
  const factors = new Map<string, number[]>();
  for (const { name: file, tensors } of headers) {
    for (const tensor of tensors) {
      const name = FACTORS.exec(tensor.name)?.[1];
      if (name === undefined) continue;
      const { shape, start, bytes: length } = tensor;
      const width = elementCount(shape);
      if (width > MAX_HEAD_SIZE) throw damagedGguf(file, `"${tensor.name}" has ${width} values`);
      const type = typeOf(file, tensor);
      const bytes = await files.read(file, start, length);
      factors.set(name, [...(await floatsOf({ type, count: 1, width, bytes }))]);
    }
  }
  return factors;
}

/** Returns the names of the tensors that the graph reads. Throws if one is missing, or there twice. */
function checkWhole(
  header: GgufHeader,
  architecture: Architecture,
  tensors: readonly PlacedTensor[],
  rules: TensorRules,
): Set<string> {
  const found = new Map<string, PlacedTensor>();
  for (const tensor of tensors) {
    if (found.has(tensor.name))
      throw damagedGguf(header.name, `it has the weights of "${tensor.stored.name}" twice`);
    found.set(tensor.name, tensor);
  }
  const read = tensorsRead(architecture.describe('none', found).graph);
  const missing = [...read].find((name) => !found.has(name));
  if (missing === undefined) return read;
  const message = `"${header.name}" lacks the tensor "${storedNameOf(rules, missing)}", which its metadata calls for.`;
  throw new StagecoachError('file_damaged', message, OTHER_FILE);
}
