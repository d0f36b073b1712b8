// A name for a model that the owner has not named: the most telling one that its source offers.
import os from 'node:os';
import path from 'node:path';
import { z } from 'zod';
import { splitVariant, stemOf } from '../../../shared/gguf-names.ts';
import { ignore } from '../../../shared/waiting.ts';
import type { Manifest } from '../manifest.ts';
import type { GgufHeader } from './gguf/header.ts';
import { textOf } from './gguf/metadata.ts';
import type { GgufModel } from './gguf/model.ts';
import type { ModelFiles } from './model-files.ts';
import { isVariantFolder } from './variants.ts';

/** Where a model comes from. */
export interface Origin {
  readonly files: ModelFiles;
  /** The file or folder that was named, or ''. */
  readonly picked: string;
  /** The last parts of its path on this PC. Empty for a repository. */
  readonly parts: readonly string[];
  readonly repository?: string;
}

const MAX_LENGTH = 100;
/** What exporters and trainers call every model, its files and its folders. */
const GENERIC =
  /^((decoder_)?model([_.-].*)?|(genai_|generation_|tokenizer_)?config|adapter_(model|config)|tokenizer|modules|chat_template|stagecoach|manifest|consolidated|weights|models|checkpoints?(-\d+)?|out(puts?)?|results?|export(s|ed)?|saved(_model)?|merged|final|best|latest|build|dist|archive|0_Transformer|snapshots|[0-9a-f]{40})$/i;
/** What converters call every GGUF file or model, and what stores call their files. */
const GENERIC_GGUF = /^(ggml-model|unsloth|gguf|hf|blobs|(sha256[:-])?[0-9a-f]{64})$/i;
/** Folders where any model may lie. The folders above them say nothing about the model. */
const COMMON_FOLDER = /^(downloads|desktop|documents|te?mp|[a-z]:)$/i;
const CACHED = /^models--(.+?--)?/;

const isTelling = (part: string): boolean =>
  part !== '' && !GENERIC.test(part) && !isVariantFolder(part);
const partsOf = (location: string): string[] =>
  location.split(/[\\/]/).filter((part) => part !== '' && part !== '.');
const withoutExtension = (file: string): string =>
  file.replace(/\.(onnx([._]data[^\\/]*)?|safetensors[^\\/]*|[a-z]+)$/i, '');

/** The parts of a path on this PC, without the folders that are too far up to say anything about the model. */
export function ownPartsOf(source: string, isFile: boolean): string[] {
  const location = isFile ? withoutExtension(source) : source;
  const home = path.join(os.homedir(), path.sep);
  const parts = partsOf(location.startsWith(home) ? location.slice(home.length) : location);
  return parts.slice(parts.findLastIndex((part) => COMMON_FOLDER.test(part)) + 1);
}

/** What a model is called, going by its hub id or by a path on any PC. */
export function nameOfLocation(location: string): string | undefined {
  const parts = partsOf(location);
  const cached = parts.findLast((part) => CACHED.test(part))?.replace(CACHED, '');
  return (cached ?? parts.findLast(isTelling) ?? parts.at(-1))
    ?.replace(/\p{Cc}/gu, '')
    .slice(0, MAX_LENGTH);
}

/** `file` is the model's main file, and `pick` the owner's answer to a choice. */
export async function nameFor(
  source: Origin,
  {
    file,
    pick,
    manifest,
    gguf,
  }: { file: string; pick?: string; manifest?: Manifest; gguf?: Pick<GgufModel, 'header'> },
): Promise<string> {
  if (gguf)
    return nameOfGguf(source, file, gguf.header)
      .replace(/\p{Cc}/gu, '')
      .slice(0, MAX_LENGTH);
  const { parts, repository } = source;
  const relative = path.posix.relative(`/${source.picked}`, `/${file}`);
  const inner = partsOf(withoutExtension(relative)).filter((part) => part !== '..');
  const picked = inner.slice(0, partsOf(pick ?? '').length);
  // Piper's voices all lie in one repository.
  const task = manifest?.kind === 'graph' ? manifest.task : undefined;
  const stem = path.posix.basename(withoutExtension(file));
  if (repository !== undefined && task?.name === 'text-to-speech' && isTelling(stem))
    return stem.replace(/\p{Cc}/gu, '').slice(0, MAX_LENGTH);
  if (repository !== undefined)
    return [path.posix.basename(repository), ...picked.filter(isTelling).slice(-1)].join('-');
  const all = [...parts, ...inner];
  const cached = all.findLast((part) => CACHED.test(part));
  // What the owner pointed at comes first, then what lies in it, and then the folders above it.
  const best = [...picked.toReversed(), ...parts.slice(-1), ...inner, ...parts.toReversed()];
  const isNamedFile = source.files.has(source.picked) && isTelling(parts.at(-1) ?? '');
  const telling =
    (isNamedFile ? parts.at(-1) : cached?.replace(CACHED, '')) ??
    best.find(isTelling) ??
    // A name such as "model_v2" was chosen by somebody, unlike "model" alone.
    best.find((part) => /^model[_-](?!\d+-of-|q\d|u?int\d|fp\d|quantized)/i.test(part)) ??
    (await nameByContent(source, file, manifest));
  const step = all.findLast((part) => /^checkpoint-\d+$/.test(part));
  return [telling.replace(/\p{Cc}/gu, '').slice(0, MAX_LENGTH), step ?? []].flat().join('-');
}

/** The variant is a part of the name, since people keep several of one model. */
function nameOfGguf(
  { repository, parts, files, picked }: Origin,
  file: string,
  header: GgufHeader,
): string {
  const { model, variant } = splitVariant(stemOf(file));
  const tells = (name: string): boolean => isTelling(name) && !GENERIC_GGUF.test(name);
  if (tells(model)) return stemOf(file);
  const folder = parts.at(files.has(picked) ? -2 : -1);
  const others = [
    path.posix.basename(repository ?? ''),
    textOf(header, 'general.name'),
    folder ?? '',
  ];
  const telling = others.map((name) => name.trim().replace(/[._-]gguf$/i, '')).find(tells);
  return [telling ?? textOf(header, 'general.architecture'), variant].filter(Boolean).join('-');
}

const text = z.string().catch('');
const configSchema = z.object({ _name_or_path: text, model_type: text });

async function nameByContent(
  { files }: Origin,
  file: string,
  manifest?: Manifest,
): Promise<string> {
  const json = await files.jsonNear(file, 'config.json').catch(ignore);
  const config = configSchema.safeParse(json).data;
  const origin = ownPartsOf(config?._name_or_path ?? '', false).findLast(isTelling);
  if (origin !== undefined) return origin.replace(CACHED, '');
  if (config?.model_type.trim()) return config.model_type;
  const [input] = manifest?.kind === 'graph' ? manifest.inputs : [];
  const [output] = manifest?.kind === 'graph' ? manifest.outputs : [];
  return input && output
    ? `${input.name}-to-${output.name}`.replace(/[^\p{L}\d_-]+/gu, '_')
    : 'model';
}
