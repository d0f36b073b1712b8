import { z } from 'zod';
import { sum } from '../../shared/lists.ts';
import { elementCount } from '../../shared/tensor.ts';
import { readJson } from '../home/text-files.ts';
import { packagePath } from '../programs/installation.ts';
import { architectureOf, type Architecture } from './families/architecture.ts';
import { outlineBlocks } from './layers/decoder.ts';
import { MANIFEST_VERSION, type LanguageManifest, type Model } from './manifest.ts';

const catalogueSchema = z.array(z.object({ source: z.string(), config: z.unknown() }));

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
      const name = source.slice(source.indexOf('/') + 1);
      return {
        source,
        parameters: sum([...architecture.shapes.values()].map(elementCount)),
        model: { id: source, name, manifest: outlineOf(architecture), isPrivate: false },
      };
    });
}

function outlineOf(architecture: Architecture): LanguageManifest {
  const logits = architecture.describe(architecture.defaultQuantization);
  const nothing = { hash: '', bytes: 0 };
  return {
    kind: 'language',
    version: MANIFEST_VERSION,
    blocks: outlineBlocks(logits.graph),
    notes: [],
    token_input: { name: '', dtype: 'int64' },
    feeds: [],
    logits: '',
    in_place: true,
    batches: true,
    takes_one_token: false,
    context_limit: architecture.contextLimit,
    hidden_size: architecture.hiddenSize,
    vocabulary_size: logits.width,
    tokenizer: nothing,
    tokenizer_config: nothing,
    end_tokens: [],
    sampling: {},
  };
}
