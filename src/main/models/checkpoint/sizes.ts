import type { Quantization } from '../../../shared/bridge.ts';
import { sum } from '../../../shared/lists.ts';
import type { Architecture } from './config.ts';
import { formatOf, groupsIn, levelBytesIn, zeroPointBytesIn, type Recipe } from './formats.ts';

type Matrix = readonly [name: string, rows: number, columns: number];

function matricesOf(architecture: Architecture, layer: number): Matrix[] {
  const { hiddenSize, mlpSize, heads, keyValueHeads, headSize } = architecture;
  const name = (part: string): string => `layers.${layer}.${part}_proj.weight`;
  return [
    [name('self_attn.q'), heads * headSize, hiddenSize],
    [name('self_attn.k'), keyValueHeads * headSize, hiddenSize],
    [name('self_attn.v'), keyValueHeads * headSize, hiddenSize],
    [name('self_attn.o'), hiddenSize, heads * headSize],
    [name('mlp.gate'), mlpSize, hiddenSize],
    [name('mlp.up'), mlpSize, hiddenSize],
    [name('mlp.down'), hiddenSize, mlpSize],
  ];
}

/** As it is stored, with its scales and zero points. */
export function matrixBytes([name, rows, columns]: Matrix, recipe: Recipe): number {
  const format = formatOf(name, [rows, columns], recipe);
  if (!format) return 4 * rows * columns;
  const scaleBytes = 4 * groupsIn(columns, format);
  return rows * (levelBytesIn(columns, format) + scaleBytes + zeroPointBytesIn(columns, format));
}

export function layerBytes(architecture: Architecture, layer: number, recipe: Recipe): number {
  return sum(matricesOf(architecture, layer).map((matrix) => matrixBytes(matrix, recipe)));
}

export function weightsInLayers(architecture: Architecture): number {
  const perLayer = sum(matricesOf(architecture, 0).map(([, rows, columns]) => rows * columns));
  return architecture.windows.length * perLayer;
}

export function recipeFor(
  architecture: Architecture,
  quantization = defaultQuantization(architecture),
): Recipe {
  return { quantization, layerCount: architecture.windows.length };
}

/**
 * Up to 1.7B weights, the largest model measured, int8 keeps float32's best token 96% of the time and
 * int4 at most 86%. So int4 is left for models whose int8 weights would take well over 2 GB.
 */
function defaultQuantization(architecture: Architecture): Quantization {
  return weightsInLayers(architecture) < 2e9 ? 'int8' : 'int4';
}
