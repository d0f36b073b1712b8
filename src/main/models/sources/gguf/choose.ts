// Which of a folder's GGUF files to import.
import path from 'node:path';
import { StagecoachError } from '../../../../shared/errors.ts';
import { partsOf } from '../../../../shared/gguf-names.ts';
import { at, uniqueBy } from '../../../../shared/lists.ts';
import { inWords, MAX_CHOICES, severalModels, type Choice } from '../choices.ts';
import type { Source } from '../source.ts';
import { openBest, openNamed, variantsAmong, variantsCalled, type Variant } from './variants.ts';

/** `shown` gives a file's name as `--pick` takes it. Undefined if there is no such model, and none was asked for. */
export async function chooseGguf(
  { files, quant, repository }: Source,
  names: readonly string[],
  shown: (name: string) => string,
): Promise<Choice | undefined> {
  const all = variantsAmong(names);
  if (all.length === 0 && quant === undefined) return undefined;
  const isNamed = quant !== undefined && quant.toLowerCase() !== 'latest';
  const wanted = isNamed ? variantsCalled(all, quant) : all;
  if (wanted.length === 0) throw noVariant(`${repository ?? ''}:${quant ?? ''}`, all);
  const models = uniqueBy(wanted, ({ model }) => model);
  if (models.length > 1)
    throw severalModels(
      models.map(({ file }) => shown(file)).map((pick) => ({ pick, label: pick })),
    );
  const variants = all.flatMap(({ file }) => partsOf(file));
  if (isNamed || wanted.length === 1)
    return {
      kind: 'gguf',
      file: at(wanted, 0).file,
      gguf: await openNamed(files, at(wanted, 0).file, repository),
      variants,
    };
  const { variant, gguf } = await openBest(files, wanted);
  const another = repository === undefined ? 'by its own path' : `as ${repository}:VARIANT`;
  const others = inWords(wanted.filter((one) => one !== variant).map(labelOf));
  const note = `Of ${wanted.length} variants, ${labelOf(variant)} balances size and quality best. Add another ${another}: ${others}.`;
  return { kind: 'gguf', file: variant.file, gguf, variants, note };
}

const labelOf = ({ name, file }: Variant): string => name || path.posix.basename(file);

function noVariant(address: string, variants: readonly Variant[]): StagecoachError {
  const names = [...new Set(variants.map(labelOf))].slice(0, MAX_CHOICES);
  return new StagecoachError(
    'file_unreadable',
    `There is no GGUF file for "${address}".`,
    names.length > 0
      ? `Name one of its variants: ${names.join(', ')}.`
      : 'The repository has no GGUF model, so leave out the colon and what follows it.',
  );
}
