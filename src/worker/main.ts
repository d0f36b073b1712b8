// The worker that our own host starts. The host's secret arrives on standard input.
import { text } from 'node:stream/consumers';
import { parseArgs } from 'node:util';
import { asStagecoachError } from '../shared/errors.ts';
import { serveStage } from './serve.ts';

const { values } = parseArgs({
  options: { host: { type: 'string' }, port: { type: 'string' }, token: { type: 'string' } },
});

try {
  await serveStage({
    host: values.host ?? '127.0.0.1',
    port: Number(values.port),
    token: values.token ?? '',
    secret: await text(process.stdin),
  });
} catch (error) {
  console.error(asStagecoachError(error).describe());
  process.exit(1);
}
