// A repository or a folder often holds one model in dozens of variants. This finds the one to add.
import path from 'node:path';
import { StagecoachError } from '../../../../shared/errors.ts';
import {
  isCompanion,
  isGguf,
  partsOf,
  splitVariant,
  stemOf,
  withoutPart,
} from '../../../../shared/gguf-names.ts';
import { at, sum, uniqueBy } from '../../../../shared/lists.ts';
import type { ModelFiles } from '../model-files.ts';
import { openGguf, UnsupportedType, type GgufModel } from './model.ts';

/** Best first: about 4.5 bits a weight are the usual choice, and more bits are safer than fewer. */
const PREFERRED = [
  ...['Q4_K_M', 'Q4_K', 'Q4_K_XL', 'Q4_K_L', 'Q4_K_S', 'MXFP4', 'MXFP4_MOE', 'Q4_0', 'IQ4_NL'],
  ...['IQ4_XS', 'Q4_1', 'Q5_K_M', 'Q5_K', 'Q5_K_S', 'Q5_0', 'Q5_1', 'Q6_K', 'Q8_0', ''],
  ...['Q3_K_L', 'Q3_K_M', 'Q3_K_S', 'Q2_K', 'BF16', 'F16', 'FP16', 'F32', 'FP32'],
];
/** A variant's name doesn't tell all its types, so its header is read. On the hub, each takes seconds. */
const MOST_TRIED = 4;

/** One variant of one model. */
export interface Variant {
  /** Its first file. */
  readonly file: string;
  /** The same for all variants of a model. */
  readonly model: string;
  /** Such as Q4_K_M, or '' if its name has none. */
  readonly name: string;
}

function variantOf(file: string): Variant {
  const words = [...file.split('/').slice(0, -1), stemOf(file)].map(splitVariant);
  return {
    file: at(partsOf(file), 0),
    model: path.posix.join(...words.map(({ model }) => model)).toLowerCase(),
    name: words.findLast(({ variant }) => variant !== '')?.variant ?? '',
  };
}

const plainName = ({ name }: Variant): string => name.replace(/^UD-/, '');

function rankOf(variant: Variant): number {
  const rank = PREFERRED.indexOf(plainName(variant));
  return rank < 0 ? PREFERRED.length : rank;
}

/** The best first. */
export function variantsAmong(names: readonly string[]): Variant[] {
  const models = names.filter((name) => isGguf(name) && !isCompanion(name));
  return uniqueBy(models, withoutPart)
    .map(variantOf)
    .sort((a, b) => rankOf(a) - rankOf(b) || a.name.length - b.name.length);
}

/** Those that the QUANT of `OWNER/REPO:QUANT` means. As for Ollama, it may also be a file's name. */
export function variantsCalled(variants: readonly Variant[], quant: string): Variant[] {
  const wanted = quant.toUpperCase();
  const stem = ({ file }: Variant): string => stemOf(file).toUpperCase();
  const ways: ((variant: Variant) => boolean)[] = [
    ({ name }) => name === wanted,
    (variant) => plainName(variant) === wanted,
    (variant) => stem(variant) === stemOf(wanted),
    (variant) => stem(variant).endsWith(`-${wanted}`),
  ];
  return ways.map((isMeant) => variants.filter(isMeant)).find(({ length }) => length > 0) ?? [];
}

/** The first of some variants that can be imported, if one of the first few can. */
async function firstThatWorks(
  files: ModelFiles,
  variants: readonly Variant[],
): Promise<{ variant: Variant; gguf: GgufModel } | undefined> {
  const likely = variants.filter((variant) => rankOf(variant) < PREFERRED.length);
  for (const variant of likely.slice(0, MOST_TRIED)) {
    try {
      return { variant, gguf: await openGguf(files, variant.file) };
    } catch (error) {
      if (!(error instanceof StagecoachError)) throw error;
    }
  }
  return undefined;
}

/** The best of a model's variants that can be imported. */
export async function openBest(
  files: ModelFiles,
  variants: readonly Variant[],
): Promise<{ variant: Variant; gguf: GgufModel }> {
  const best = at(variants, 0);
  try {
    return { variant: best, gguf: await openGguf(files, best.file) };
  } catch (error) {
    const other =
      error instanceof UnsupportedType && (await firstThatWorks(files, variants.slice(1)));
    if (!other) throw error;
    return other;
  }
}

/** Opens the file that the owner named. If its type is refused, the error names the nearest variant that works. */
export async function openNamed(
  files: ModelFiles,
  file: string,
  repository: string | undefined,
): Promise<GgufModel> {
  try {
    return await openGguf(files, file);
  } catch (error) {
    if (!(error instanceof UnsupportedType)) throw error;
    const others = nearestTo(files, variantOf(file));
    // A download that the owner began earlier stays, so that it can be resumed.
    const unbegun = others
      .flatMap((other) => partsOf(other.file))
      .filter((part) => files.bytesToFetch(part) === files.sizeOf(part));
    const working = (await firstThatWorks(files, others))?.variant;
    if (!working) throw error;
    for (const part of unbegun) files.discard(part);
    const address = repository === undefined ? working.file : `${repository}/${working.file}`;
    const remedy = `The variant ${working.name || stemOf(working.file)} works: add ${address}.`;
    throw new StagecoachError(error.code, error.message, remedy);
  }
}

/** The model's other variants, by how near they are in size. */
function nearestTo(files: ModelFiles, own: Variant): Variant[] {
  const bytesOf = ({ file }: Variant): number =>
    sum(partsOf(file).map((part) => files.sizeOf(part)));
  const distance = (variant: Variant): number => Math.abs(bytesOf(variant) - bytesOf(own));
  try {
    return variantsAmong(files.list())
      .filter(({ model, file }) => model === own.model && file !== own.file)
      .sort((a, b) => distance(a) - distance(b));
  } catch {
    // The file may lie in a folder that is too large to list.
    return [];
  }
}
