// What the names of GGUF files say, as llama.cpp's tools and the publishers on the hub choose them.

const MAX_PARTS = 4096;
const PART = /-(\d{5})-of-(\d{5})(?=\.gguf$)/i;
/** Unsloth puts UD- before the variants that it mixes itself. */
const VARIANT =
  /(?<![a-z\d])(UD-)?([IT]?Q\d(_[a-z\d]{1,3})*|MXFP4(_MOE)?|NVFP4|BF16|FP?16|FP?32)(?![a-z\d])/gi;
/** A vision projector, a draft head, or a quantiser's measurements. */
const COMPANION = /mmproj|^mtp-|(^|[._-])imatrix(_\w+)?\.gguf$/i;

const baseOf = (path: string): string => path.replace(/^.*[\\/]/s, '');

export const isGguf = (path: string): boolean => /\.gguf$/i.test(path);

/** Whether a GGUF file only goes with a model. */
export const isCompanion = (path: string): boolean => isGguf(path) && COMPANION.test(baseOf(path));

/** Whether a GGUF file holds a model's vision tower. */
export const isProjector = (path: string): boolean => isGguf(path) && /mmproj/i.test(baseOf(path));

/** The same for all the parts of a split file. */
export const withoutPart = (path: string): string => path.replace(PART, '');

/** All the parts of the model that this file is a part of, in their order. */
export function partsOf(path: string): string[] {
  const [, own = '', count = ''] = PART.exec(path) ?? [];
  if (Number(own) < 1 || Number(own) > Number(count) || Number(count) > MAX_PARTS) return [path];
  return Array.from({ length: Number(count) }, (_, index) =>
    path.replace(PART, (part) => part.replace(own, String(index + 1).padStart(5, '0'))),
  );
}

/** Splits a name such as Qwen3-4B-Q4_K_M into the model and its variant, which may be ''. */
export function splitVariant(name: string): { model: string; variant: string } {
  const found = [...name.matchAll(VARIANT)].at(-1);
  if (!found) return { model: name, variant: '' };
  const before = name.slice(0, found.index).replace(/[._ -]$/, '');
  const model = (before + name.slice(found.index + found[0].length)).replace(/^[._ -]/, '');
  return { model, variant: found[0].toUpperCase() };
}

/** A file's name without its folder, its part's number and its extension. */
export const stemOf = (path: string): string => baseOf(withoutPart(path)).replace(/\.gguf$/i, '');
