import { z } from 'zod';
import { readJson } from '../home/text-files.ts';
import { packagePath } from '../programs/installation.ts';
import { architectureOf, type Architecture } from './checkpoint/config.ts';
import { layerBytes, matrixBytes, recipeFor, weightsInLayers } from './checkpoint/sizes.ts';
import {
  MANIFEST_VERSION,
  type BlobRef,
  type Block,
  type LanguageManifest,
  type Model,
} from './manifest.ts';

const catalogueSchema = z.array(
  z.object({ source: z.string(), config: z.looseObject({ vocab_size: z.int() }) }),
);

export interface Offer {
  readonly source: string;
  readonly parameters: number;
  /** What importing would make, as far as sizes go. It can be planned, but has no files. */
  readonly model: Model;
}

/** The published checkpoints that the UI suggests. */
export function readCatalogue(): Offer[] {
  return catalogueSchema
    .parse(readJson(packagePath('resources', 'catalogue.json')))
    .map(({ source, config }) => {
      const architecture = architectureOf(config);
      const tables =
        (architecture.tiedEmbedding ? 1 : 2) * config.vocab_size * architecture.hiddenSize;
      const manifest = outlineOf(architecture, config.vocab_size);
      const model = {
        id: source,
        name: source.slice(source.indexOf('/') + 1),
        manifest,
        isPrivate: false,
      };
      return { source, parameters: weightsInLayers(architecture) + tables, model };
    });
}

function outlineOf(architecture: Architecture, vocabularySize: number): LanguageManifest {
  const {
    hiddenSize,
    keyValueHeads: heads,
    headSize: size,
    maxPositions,
    tiedEmbedding,
    windows,
  } = architecture;
  const nothing = { hash: '', bytes: 0 };
  const block = (weights: BlobRef[], state: Block['state'] = []): Block => ({
    graph: nothing,
    weights,
    inputs: [],
    outputs: [],
    read_bytes: weights[0]?.bytes ?? 0,
    layers: state.length / 2,
    state,
    activations: [],
  });
  const recipe = recipeFor(architecture);
  const table = (hash: string): BlobRef => ({
    hash,
    bytes: matrixBytes([hash, vocabularySize, hiddenSize], recipe),
  });
  const rotary = { hash: 'rotary', bytes: 4 * maxPositions * size };
  const cache = { kind: 'kv', past: '', present: '', dtype: 'float32', heads, size } as const;
  const layers = windows.map((_, layer) =>
    block(
      [{ hash: `layer ${layer}`, bytes: layerBytes(architecture, layer, recipe) }, rotary],
      [cache, cache],
    ),
  );
  return {
    kind: 'language',
    version: MANIFEST_VERSION,
    blocks: [
      block([table('embedding')]),
      ...layers,
      block([table(tiedEmbedding ? 'embedding' : 'head')]),
    ],
    notes: [],
    token_input: { name: '', dtype: 'int64' },
    feeds: [],
    logits: '',
    in_place: true,
    batches: true,
    takes_one_token: false,
    context_limit: maxPositions,
    hidden_size: hiddenSize,
    vocabulary_size: vocabularySize,
    tokenizer: nothing,
    tokenizer_config: nothing,
    end_tokens: [],
    sampling: {},
  };
}
