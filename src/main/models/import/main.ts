// The import program: a child process, so that the host neither stalls nor keeps the memory.
import path from 'node:path';
import { StagecoachError } from '../../../shared/errors.ts';
import { answerRequests } from '../../programs/program.ts';
import { Blobs } from '../blobs.ts';
import type { Manifest } from '../manifest.ts';
import { convertCheckpoint } from './checkpoint.ts';
import { choose, type Choice } from './choose.ts';
import type { ImportRequest, ImportResult, Job, Report } from './job.ts';
import { importIfDecoder } from './language.ts';
import { ingestGraph, storeBlock } from './onnx-graph.ts';
import { openSource } from './source.ts';
import { importStageGraph } from './stage-graph.ts';

const REPORT_INTERVAL_MS = 100;

function throttle(report: Report): Report {
  let last = { text: '', atMs: 0 };
  return (progress) => {
    if (progress.text === last.text && performance.now() - last.atMs < REPORT_INTERVAL_MS) return;
    last = { text: progress.text, atMs: performance.now() };
    report(progress);
  };
}

async function importChoice(
  job: Job,
  choice: Choice,
  { quantize, asGraph }: ImportRequest,
): Promise<{ manifest: Manifest; name?: string }> {
  if (choice.kind !== 'checkpoint' && quantize !== undefined && quantize !== 'none') {
    throw new StagecoachError(
      'invalid_request',
      `--quantize is for safetensors checkpoints, and "${choice.file}" is ONNX.`,
      'Leave it out.',
    );
  }
  if (choice.kind === 'stage_graph') return importStageGraph(job, choice.file);
  const { model, note } =
    choice.kind === 'onnx'
      ? { model: await ingestGraph(job, choice.file), note: choice.note }
      : await convertCheckpoint(job, choice.file, quantize);
  const decoder = asGraph ? undefined : await importIfDecoder(job, model, choice.file);
  const notes = [note ?? [], decoder?.notes ?? []].flat();
  if (decoder?.kind) return { manifest: { ...decoder, notes } };
  const block = await storeBlock(job.blobs, model);
  const { inputs, outputs } = block;
  return { manifest: { kind: 'graph', version: 1, blocks: [block], notes, inputs, outputs } };
}

answerRequests(async (request: ImportRequest, send: Report): Promise<ImportResult> => {
  const report = throttle(send);
  const source = await openSource(request, report);
  const job = {
    files: source.files,
    blobs: new Blobs(path.join(request.stagingFolder, 'blobs')),
    report,
  };
  const choice = await choose(source, request.quantize !== undefined);
  const { manifest, name = source.name } = await importChoice(job, choice, request);
  const { hash } = await job.blobs.write([Buffer.from(JSON.stringify(manifest))]);
  source.finish?.();
  return { id: hash, name };
});
