// Runs under Wine, beside a copy of dist/ and the Windows modules. For each list of graphs in the job
// that it is given, it compiles one context as a worker does, and prints a line of JSON.
import fs from 'node:fs';
import path from 'node:path';
import { traceWeights } from './dist/worker/node-weights.js';
import { placementOf } from './dist/worker/placement.js';
import { describeDevices, devicePointers } from './dist/worker/runtime/devices.js';
import { Runtime } from './dist/worker/runtime/library.js';
import { openSession } from './dist/worker/runtime/open-session.js';
import { prepareLibraryFolder } from './dist/worker/windows/packages.js';

const { library, deviceId, request, contexts } = JSON.parse(fs.readFileSync(process.argv[2]));

const runtime = new Runtime();
prepareLibraryFolder(library);
// With this ending, a plugin may list devices that the PC lacks. They compile, and run nothing.
const name = 'OpenVINOExecutionProvider.virtual';
await runtime.callAsync('RegisterExecutionProviderLibrary', runtime.environment, name, library);
const devices = describeDevices(runtime, devicePointers(runtime), { path: library, version: null });
const device = devices.find(({ info }) => info.id === deviceId);

for (const { folder, graphs } of contexts) {
  const placements = [];
  const before = process.cpuUsage();
  for (const [index, file] of graphs.entries()) {
    const { graph, weights } = traceWeights(fs.readFileSync(file));
    const session = await openSession(runtime, graph, {
      ...{ device, request, compileTo: path.join(folder, `${index}.onnx`) },
      sharing: graphs.length > 1 ? { index, isLast: index === graphs.length - 1 } : undefined,
    });
    placements.push(placementOf(session, device.info.provider, weights));
    session.release();
  }
  const { user, system } = process.cpuUsage(before);
  const peakBytes = 1024 * process.resourceUsage().maxRSS;
  console.log(`\n${JSON.stringify({ placements, seconds: (user + system) / 1e6, peakBytes })}`);
}
process.exit(0);
