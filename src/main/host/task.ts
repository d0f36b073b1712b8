import { UPLOAD_PREFIX } from '../../shared/bridge.ts';
import { Upload } from '../models/sources/upload.ts';
import type { Handler } from './services.ts';

export const runTask: Handler<'task'> = async ({ host, signal, onProgress }, request) => {
  const uploads: Upload[] = [];
  const inputs = request.inputs.map((input) => {
    const path = input instanceof Object && 'path' in input ? String(input.path) : '';
    const upload = path.startsWith(UPLOAD_PREFIX) && Upload.namedBy(host.home, path);
    if (!upload) return input;
    uploads.push(upload);
    return { path: upload.source() };
  });
  try {
    const found = await host.tasks.find(request.model, signal);
    const results = await host.tasks.run(found, { ...request, inputs }, { signal, onProgress });
    const route = host.routes.status().find(({ model }) => model === found.model.name);
    return { ...results, stages: route?.stages ?? [] };
  } finally {
    await Promise.all(uploads.map((upload) => upload.delete()));
  }
};
