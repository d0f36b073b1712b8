// A worker of someone else's: version 1 only, on the stock binding, with as few reply fields as it
// can get away with. The file that --plan names says how it is to misbehave; it is read anew at
// each request.
import fs from 'node:fs';
import net from 'node:net';
import { parseArgs } from 'node:util';
import { InferenceSession, Tensor } from 'onnxruntime-node';
import { frame, rawFrame, readFrames } from './wire.js';

const names = ['plan', 'host', 'port', 'token'];
const { values } = parseArgs({
  options: Object.fromEntries(names.map((name) => [name, { type: 'string' }])),
});
const plan = () => JSON.parse(fs.readFileSync(values.plan, 'utf8'));
const TYPES = {
  '<f4': ['float32', Float32Array],
  '<i8': ['int64', BigInt64Array],
  '|u1': ['uint8', Uint8Array],
};

function dial(token) {
  const socket = net.connect(Number(values.port), values.host);
  const providers = plan().providers ?? ['CPUExecutionProvider'];
  socket.write(frame({ op: 'hello', body: { token, available_providers: providers } }));
  return socket;
}

console.error('outside worker starting');
if (plan().hello === 'never') await new Promise((resolve) => setTimeout(resolve, 60_000));
if (plan().hello?.startsWith('wrong')) {
  const turnedAway = dial('0'.repeat(32));
  await new Promise((resolve) => turnedAway.on('close', resolve).resume());
  if (plan().hello === 'wrong') process.exit(3);
}

const socket = dial(values.token);
let session;
let ep;

async function run(tensors) {
  const feeds = tensors.map(({ name, dtype, shape, data }) => {
    const [type, array] = TYPES[dtype];
    return [name, new Tensor(type, new array(data.buffer), shape)];
  });
  return Object.entries(await session.run(Object.fromEntries(feeds))).map(
    ([name, { type, dims, data }]) => {
      if (ep !== 'cpu' && plan().wrongNumbers) data[0] += 100;
      const dtype = Object.keys(TYPES).find((key) => TYPES[key][0] === type);
      return {
        name: plan().rename ?? name,
        dtype,
        shape: dims,
        data: new Uint8Array(data.buffer, data.byteOffset, data.byteLength),
      };
    },
  );
}

for await (const { op, body, tensors, isJson } of readFrames(socket)) {
  if (!isJson) throw new Error('addressed in version 2');
  const fault = plan()[op];
  if (fault) console.error(`last words before ${fault}`);
  if (fault === 'crash') process.exit(7);
  else if (fault === 'hang') await new Promise((resolve) => setTimeout(resolve, 60_000));
  else if (fault === 'garbage') socket.write(rawFrame('not json'));
  else if (fault === 'huge header') socket.write(Buffer.from([0x7f, 0xff, 0xff, 0xff]));
  else if (fault === 'huge tensor') {
    socket.write(
      rawFrame(
        JSON.stringify({
          op: 'ok',
          tensors: [{ name: 'y', dtype: '|u1', shape: [2 ** 32], nbytes: 2 ** 32 }],
        }),
      ),
    );
  } else if (fault === 'err')
    socket.write(frame({ op: 'err', body: { message: 'not today', code: 'ValueError' } }));
  else if (op === 'load') {
    ({ ep } = body);
    session = await InferenceSession.create(body.graph_path);
    const fraction = ep === 'cpu' ? 'NaN' : (plan().fraction ?? 'null');
    socket.write(rawFrame(`{"op": "ok", "body": {"fraction_on_target": ${fraction}}}`));
  } else if (op === 'run') socket.write(frame({ op: 'ok', tensors: await run(tensors) }));
  else if (op === 'close') socket.end(frame({ op: 'ok' }), () => process.exit(0));
  else socket.write(frame({ op: 'ok' }));
}
