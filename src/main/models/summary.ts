import { at, uniqueBy } from '../../shared/lists.ts';
import { describeTarget } from '../../shared/precompiled.ts';
import type { ModelSummary } from '../../shared/status.ts';
import { blobsOf, isGraph, layerCount, pipelineOf, totalBytes, type Manifest } from './manifest.ts';
import type { Entry } from './store.ts';
import { stepsOf } from './tasks/steps.ts';

export function summarize(
  entry: Entry,
  manifest: Manifest,
  known: Pick<ModelSummary, 'tasks' | 'task' | 'refusals' | 'base'>,
): ModelSummary {
  const isLanguage = manifest.kind === 'language';
  const stageGraph = manifest.kind === 'stage_graph' ? manifest : undefined;
  const prompts = (isGraph(manifest) ? manifest.embedding?.prompts : undefined) ?? [];
  const targets = manifest.blocks.flatMap((block) => block.compiled_for ?? []);
  const { name, first_name, id, private: isPrivate, kept, added_at } = entry;
  return {
    ...{ name, first_name, id, private: isPrivate, kept, added_at },
    borrowed: entry.borrowed ?? false,
    kind: manifest.kind,
    qdq: isGraph(manifest) ? manifest.qdq?.format : undefined,
    compiled_for: targets.length > 0 ? uniqueBy(targets, describeTarget) : undefined,
    stays_here: pipelineOf(manifest) && true,
    bytes: totalBytes(blobsOf(manifest)),
    layers: isLanguage ? layerCount(manifest.blocks) : null,
    embeds: known.tasks.includes('feature-extraction'),
    prompts: prompts.some(({ text }) => text !== '') ? prompts.map(({ name }) => name) : undefined,
    inputs: isGraph(manifest) ? manifest.inputs : [],
    outputs: isGraph(manifest) ? manifest.outputs : [],
    stages:
      stageGraph?.stages.map(({ name, for_each: each }, index) => {
        const { inputs, outputs } = at(manifest.blocks, index);
        return {
          name,
          inputs,
          outputs,
          for_each: each?.of,
          steps: each && stepsOf(each.task, true),
        };
      }) ?? [],
    steps: stageGraph?.task && stepsOf(stageGraph.task, false),
    edges: stageGraph?.edges ?? [],
    notes: manifest.notes,
    pins: entry.pins ?? {},
    ...known,
  };
}
