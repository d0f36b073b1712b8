// Runs under Wine, beside a copy of dist/ and the Windows modules. It prints what it finds as lines of JSON.
import { once } from 'node:events';
import net from 'node:net';
import { smallestGraph } from './dist/main/models/self-test.js';
import { isOfAnotherAccount } from './dist/main/stages/dialler-account.js';
import { graphTensors } from './dist/main/stages/load.js';
import { memoryCapOf } from './dist/main/stages/memory-cap.js';
import { Worker, WORKER_WAITS } from './dist/main/stages/worker.js';

const say = (facts) => console.log(JSON.stringify(facts));

const options = { lowPriority: true, waits: WORKER_WAITS, onSpawn() {} };
const command = [
  process.execPath,
  new URL('dist/worker/main.js', import.meta.url).pathname.slice(1),
];
// Named as an outside worker, so that the host asks the system whose connection it is.
const outside = await Worker.start({ ...options, command }, new AbortController().signal);
await outside.retire();

const worker = await Worker.start(options, new AbortController().signal);
const cap = memoryCapOf(worker.pid);
cap.set(2 ** 33);
cap.set(2 ** 30);
await worker.call({ op: 'load', tensors: graphTensors([smallestGraph()]) });
const committedBytes = cap.committedBytes();
await worker.retire();
cap.close();

const server = net.createServer();
await once(server.listen(0, '127.0.0.1'), 'listening');
say({ committedBytes, port: server.address().port });
const [socket] = await once(server, 'connection');
say({ isRefused: isOfAnotherAccount(socket.remotePort, socket.localPort) });
process.exit(0);
