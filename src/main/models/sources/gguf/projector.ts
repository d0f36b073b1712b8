// Finds a GGUF model's vision tower: in an `mmproj` file beside it, or in Ollama's file of the whole model.
import path from 'node:path';
import type { Quantization } from '../../../../shared/bridge.ts';
import { isGguf, isProjector, splitVariant, stemOf } from '../../../../shared/gguf-names.ts';
import { at, uniqueBy } from '../../../../shared/lists.ts';
import type { Projector } from '../../families/towers/tower.ts';
import type { ModelFiles } from '../model-files.ts';
import { problemIn, TowerImport, towerNameOf } from '../tower.ts';
import { readGgufHeader, type GgufHeader, type GgufTensor } from './header.ts';
import { textOf } from './metadata.ts';
import type { GgufModel } from './model.ts';
import { variantsAmong } from './variants.ts';

/** Sixteen bits lose nothing that matters, and take half of what float32 does. */
const PREFERRED = ['F16', 'FP16', 'BF16', '', 'Q8_0', 'F32', 'FP32'];
/** On the hub, reading a header takes seconds. */
const MOST_TRIED = 4;
/** `mm.a.` is the projection of an audio encoder. */
const OF_TOWER = /^(v\.|mm\.(?!a\.)|model\.vision_tower\.)/;

export interface GgufTower {
  readonly tower: TowerImport;
  /** The file that holds it, and its tensors there. */
  readonly name: string;
  readonly tensors: readonly GgufTensor[];
}

/** The tower, or why the one that was found can't be built. Undefined if none was found. */
export async function findGgufTower(
  files: ModelFiles,
  gguf: GgufModel,
  wanted: Quantization | undefined,
): Promise<GgufTower | string | undefined> {
  if (!gguf.architecture.family.tower) return undefined;
  let problem: string | undefined;
  const { candidates, isAlone } = projectorsNear(files, gguf.header.name);
  for (const name of candidates.slice(0, MOST_TRIED)) {
    try {
      const header = await readGgufHeader(files, name);
      const [own, its] = [gguf.header, header].map((one) => textOf(one, 'general.name'));
      // Another model's tower may fit, and would make this one see nonsense.
      const belongs = isAlone || isNamedAfter(name, gguf.header.name) || (!!own && own === its);
      const found = belongs
        ? towerIn(header, gguf, wanted)
        : `Nothing says that "${name}" is this model's, since other models lie beside it. Put the two in a folder of their own.`;
      if (typeof found !== 'string') return found;
      problem ??= found;
    } catch (error) {
      problem ??= problemIn(error);
    }
    files.used.delete(name);
  }
  const isInside = gguf.header.tensors.some(({ name }) => OF_TOWER.test(name));
  return isInside ? towerIn(gguf.header, gguf, wanted) : problem;
}

/** The best first. A repository with a folder for each variant keeps its projectors above those. */
function projectorsNear(
  files: ModelFiles,
  file: string,
): { candidates: string[]; isAlone: boolean } {
  const folder = path.posix.dirname(file);
  const near = [...new Set([folder, path.posix.dirname(folder)])]
    .flatMap((place) => files.namesIn(place))
    .filter(isGguf);
  const rankOf = (name: string): number => {
    const rank = PREFERRED.indexOf(splitVariant(stemOf(name)).variant);
    return (rank < 0 ? PREFERRED.length : rank) + (isNamedAfter(name, file) ? 0 : 100);
  };
  return {
    candidates: near.filter(isProjector).sort((a, b) => rankOf(a) - rankOf(b)),
    isAlone: uniqueBy(variantsAmong(near), ({ model }) => model).length <= 1,
  };
}

/** As `mmproj-gemma-3-4b-it-f16.gguf` is after `gemma-3-4b-it-Q4_K_M.gguf`. */
function isNamedAfter(projector: string, model: string): boolean {
  const bare = (name: string): string =>
    splitVariant(stemOf(name))
      .model.toLowerCase()
      .replace(/mmproj|[^a-z\d]/g, '');
  return bare(projector) !== '' && bare(projector) === bare(model);
}

function towerIn(
  header: GgufHeader,
  { architecture, header: text }: GgufModel,
  wanted: Quantization | undefined,
): GgufTower | string {
  const { name } = header;
  const form = at(
    [architecture.family.tower].filter((one) => one !== undefined),
    0,
  );
  const kind =
    textOf(header, 'clip.vision.projector_type') || textOf(header, 'clip.projector_type');
  if (header !== text && !form.projectors.includes(kind))
    return `"${name}" is the projector of another kind of model (${kind.slice(0, 100) || 'unnamed'}).`;
  const tensors = header.tensors.filter((tensor) => OF_TOWER.test(tensor.name));
  const shapes = new Map(tensors.map((one) => [towerNameOf(architecture, one.name), one.shape]));
  const projector: Projector = {
    get: (key) => header.get(`${textOf(header, 'general.architecture')}.vision.${key}`),
    ofText: (key) => text.get(`${textOf(text, 'general.architecture')}.${key}`),
    shapeOf: (tensor) => shapes.get(tensor),
  };
  try {
    const described = { ...form.filesOf(projector, architecture.config), tokenizer: {} };
    const tower = new TowerImport(architecture, form.build(described, architecture.config), wanted);
    const problem = tower.problemOf(tensors, true);
    return problem === undefined ? { tower, name, tensors } : `"${name}" doesn't fit. ${problem}`;
  } catch (error) {
    return `"${name}" doesn't fit. ${problemIn(error)}`;
  }
}
