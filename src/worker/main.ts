// The worker that our own host starts. The host's secret arrives on standard input.
// The first two imports are for later modules: here they load three times as fast.
import 'node:crypto';
import 'node:net';
import { parseArgs } from 'node:util';
import { keepYoungHeapSmall } from '../shared/young-heap.ts';

const { values } = parseArgs({
  options: { host: { type: 'string' }, port: { type: 'string' }, token: { type: 'string' } },
});
const secret = (await process.stdin.setEncoding('utf8').toArray()).join('');

keepYoungHeapSmall();
const [{ serveStage }, { asStagecoachError }] = await Promise.all([
  import('./serve.ts'),
  import('../shared/errors.ts'),
]);

try {
  await serveStage({
    host: values.host ?? '127.0.0.1',
    port: Number(values.port),
    token: values.token ?? '',
    secret,
  });
} catch (error) {
  console.error(asStagecoachError(error).describe());
  process.exit(1);
}
