import path from 'node:path';
import type { ModelProto } from 'onnx-buf';
import { StagecoachError } from '../../../shared/errors.ts';
import { ignore } from '../../../shared/waiting.ts';
import { Blobs } from '../blobs.ts';
import { encodeManifest, isGraph } from '../manifest.ts';
import { importArtifact } from './artifact.ts';
import { convertCheckpoint } from './checkpoint.ts';
import type { Choice } from './choices.ts';
import type { Converted } from './conversion.ts';
import { Chooser } from './choose.ts';
import { refuseOwnRuntimes } from './genai-config.ts';
import { convertGguf } from './gguf/import.ts';
import type { ImportRequest, ImportResult, Job, NamedManifest, Report } from './job.ts';
import { importIfDecoder } from './language.ts';
import { importAdapter } from './lora/import.ts';
import { nameFor } from './naming.ts';
import { ingestGraph } from './onnx-graph.ts';
import { importPipeline } from './pipeline.ts';
import { importPlainGraph } from './plain-graph.ts';
import { proposeStageGraph } from './proposal.ts';
import { importQdq } from './qdq.ts';
import { importShardTar, isTar } from './shard-tar.ts';
import { fingerprintOf, openSource, type Source } from './source.ts';
import { importStageGraph } from './stage-graph.ts';
import { convertStatelessCheckpoint, statelessArchitectureNear } from './stateless-checkpoint.ts';
import { withTask } from './tasks/find-task.ts';
import { notGraph, restateTask } from './tasks/restate.ts';
import { withVision } from './tower.ts';
import { importWhisper, isWhisper } from './whisper.ts';

async function importChoice(
  job: Job,
  choice: Choice,
  request: ImportRequest,
  source: Source,
): Promise<NamedManifest> {
  const { quantize, asGraph, manifest, pick, stagingFolder, base } = request;
  const { file } = choice;
  if (choice.kind === 'adapter' && (asGraph || quantize !== undefined)) {
    const message = `"${file}" is an adapter, which can be neither quantised nor run as a graph.`;
    throw new StagecoachError(
      'invalid_request',
      message,
      'Add it without --quantize. It suits a base of any precision.',
    );
  }
  if (choice.kind !== 'adapter' && base) {
    const message = `--base is for adapters, and "${file}" is a whole model.`;
    throw new StagecoachError('invalid_request', message, 'Leave it out.', 'base');
  }
  if (
    !['checkpoint', 'gguf'].includes(choice.kind) &&
    quantize !== undefined &&
    quantize !== 'none'
  ) {
    throw new StagecoachError(
      'invalid_request',
      '--quantize is for safetensors checkpoints and GGUF files, and this model is ONNX.',
      'Leave it out.',
    );
  }
  const importGraph = async (
    model: ModelProto,
    note?: string,
    { matrices, vision }: Partial<Converted> = {},
    files = job.files,
  ): Promise<NamedManifest> => {
    const described = { ...job, files };
    const decoder = asGraph ? undefined : await importIfDecoder(described, model, file);
    const graph = decoder?.kind ? decoder : await importPlainGraph(job, model);
    const result =
      graph.kind === 'graph' && !asGraph && !request.task
        ? await withTask(described, graph, file)
        : graph;
    const notes = [...new Set([note ?? [], decoder?.notes ?? [], result.notes].flat())];
    if (result.kind !== 'language') return { manifest: { ...result, notes } };
    const ofText = { ...result, notes, matrices: matrices && (await job.blobs.write([matrices])) };
    return { manifest: vision ? await withVision(job, ofText, vision) : ofText };
  };
  switch (choice.kind) {
    case 'pipeline':
      return { manifest: await importPipeline(job, file) };
    case 'onnx': {
      await refuseOwnRuntimes(job.files, file);
      const count = choice.variants?.length ?? 1;
      const note = `Of ${count} graphs, ${file} suits this PC's CPU best; add another by its own path.`;
      return importGraph(await ingestGraph(job, file), count > 1 ? note : undefined);
    }
    case 'checkpoint': {
      if (await isWhisper(job.files, file))
        return { manifest: await importWhisper(job, file, quantize) };
      const stateless = await statelessArchitectureNear(job.files, file);
      if (stateless) {
        const { model, note } = await convertStatelessCheckpoint(job, file, stateless, quantize);
        return importGraph(model, note);
      }
      const { model, note, contextLimit, ...more } = await convertCheckpoint(job, file, quantize);
      const { manifest: built } = await importGraph(model, note, more);
      // Its family knows this better than config.json says it.
      const isDecoder = built.kind === 'language';
      return { manifest: isDecoder ? { ...built, context_limit: contextLimit } : built };
    }
    case 'gguf': {
      const folder = path.join(stagingFolder, 'described');
      const { model, note, described, ...more } = await convertGguf(
        job,
        choice.gguf,
        quantize,
        folder,
      );
      return importGraph(model, note, more, described);
    }
    case 'adapter':
      return importAdapter(job, choice, request);
    case 'artifact':
      return importArtifact(job, file);
    case 'stage_graph':
      return importStageGraph(job, file, manifest ?? (await job.files.json(file)), request);
    case 'several':
      throw new StagecoachError(
        'manifest_needed',
        `No stagecoach.json says how these graphs connect: ${choice.graphs.join(', ')}.`,
        'Confirm or edit the manifest that their tensors suggest, or add one graph alone.',
        undefined,
        await proposeStageGraph(job, file, choice.graphs, await nameFor(source, { file, pick })),
      );
  }
}

/** Imports whatever a request names, and writes its blobs to the staging folder. */
export async function importModel(request: ImportRequest, report: Report): Promise<ImportResult> {
  const { restates, qdq } = request;
  if (restates !== undefined)
    return qdq ? importQdq(request, restates, qdq, report) : restateTask(request, restates, report);
  if (isTar(request.source)) return importShardTar(request, report);
  const source = await openSource(request, report);
  const blobs = new Blobs(path.join(request.stagingFolder, 'blobs'));
  const job = { files: source.files, blobs, report, providers: request.providers };
  const chooser = new Chooser(source, request);
  const choice = await chooser.choose();
  const imported = await importChoice(job, choice, request, source);
  const { name, notes = [], baseName } = imported;
  let { manifest } = imported;
  if (request.task) {
    if (!isGraph(manifest)) throw notGraph();
    manifest = await withTask(job, manifest, choice.file, request.task);
  }
  const { hash } = await blobs.write([encodeManifest(manifest)]);
  const named =
    choice.kind === 'adapter' && choice.header ? { gguf: { header: choice.header } } : {};
  const suggested =
    name ??
    source.name ??
    (await nameFor(source, { ...choice, ...named, pick: request.pick, manifest }));
  return {
    id: hash,
    // An adapter that lies in its base's folder would have the same name.
    name: suggested === baseName ? `${suggested}-adapter` : suggested,
    notes: [...notes, ...(source.notes ?? []), ...chooser.leftOut(choice)],
    fingerprint: source.downloaded
      ? request.source
      : await fingerprintOf(source.files, choice.file).catch(ignore),
    download: source.downloaded?.(),
    isBase: source.isBase,
  };
}
