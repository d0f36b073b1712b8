import path from 'node:path';
import { StagecoachError } from '../../../shared/errors.ts';
import { invalidInput } from '../../batches/items.ts';
import { isGraph, type GraphManifest, type Model } from '../../models/manifest.ts';
import { Upload } from '../../models/sources/upload.ts';
import type { Handler, Services } from '../services.ts';
import { Quantization } from './quantize.ts';

async function graphNamed({ store }: Services, name: string): Promise<Model<GraphManifest>> {
  const model = await store.model(name);
  const { manifest } = model;
  if (!isGraph(manifest)) {
    const message = `"${model.name}" is a language model or an adapter, and only graphs are quantised from examples.`;
    const remedy = 'To make a language model smaller, add its checkpoint with --quantize.';
    throw new StagecoachError('wrong_model_kind', message, remedy, 'model');
  }
  if (model.isBorrowed) {
    const message = `"${model.name}" is a peer's model, and this PC stores only the parts that it runs.`;
    throw new StagecoachError('invalid_request', message, 'Add your own copy of it.', 'model');
  }
  return { ...model, manifest };
}

export const quantizeModel: Handler<'quantize'> = async (call, order) => {
  const { host } = call;
  const uploads = order.examples.map((source) => Upload.namedBy(host.home, source));
  try {
    const paths = order.examples.map((source, index) => uploads[index]?.source() ?? source);
    const relative = paths.find((file) => !path.isAbsolute(file));
    if (relative) throw invalidInput(`"${relative}" is no whole path.`, 'Give one from the root.');
    const model = await graphNamed(host, order.model);
    host.qdqReports.delete(model.id);
    const report = await new Quantization(call, model, order).run(paths);
    host.qdqReports.set(model.id, report);
    return report;
  } finally {
    for (const upload of uploads) await upload?.delete();
  }
};
