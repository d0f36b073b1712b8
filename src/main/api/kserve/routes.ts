// The Open Inference Protocol (KServe v2), for any graph and for each stage of a stage graph.
import { once } from 'node:events';
import { Readable } from 'node:stream';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { promisify } from 'node:util';
import { Worker } from 'node:worker_threads';
import zlib from 'node:zlib';
import type { FastifyInstance, FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { messageOf, StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { KIB, MIB } from '../../../shared/sizes.ts';
import type { TensorInfo } from '../../../shared/tensor.ts';
import { SerialQueue } from '../../../shared/waiting.ts';
import { checkInputs, runTarget } from '../../engine/run-graph.ts';
import type { Host } from '../../host.ts';
import { targetNamed, type Target } from '../../models/target.ts';
import { packagePath, VERSION } from '../../programs/installation.ts';
import { BODY_LIMITS, bytesOfBody, invalid, takeBytes } from '../bodies.ts';
import type { Intake } from '../intake.ts';
import { BYTES, documented } from '../openapi.ts';
import { clientGone, failWith } from '../responses.ts';
import type { ThreadData } from './decoding-thread.ts';
import {
  datatypeOf,
  decodeInferRequest,
  encodeInferReply,
  inferRequestSchema,
  type Decoded,
} from './tensors.ts';

const HEADER_LENGTH = 'inference-header-content-length';
/** Every route of this protocol fails with a plain string, not with OpenAI's error. */
const OWN_ERRORS = { failure: z.object({ error: z.string().optional() }) };

type ModelRequest = FastifyRequest<{ Params: { name: string; version?: string } }>;
type Handler = (request: ModelRequest, reply: FastifyReply) => unknown;

function describe({ name, dtype, shape }: TensorInfo): object {
  const sizes = shape?.map((size) => (typeof size === 'number' ? size : -1)) ?? [-1];
  return { name, datatype: dtype ? datatypeOf(dtype) : 'BYTES', shape: sizes };
}

async function unzip(bytes: Buffer, encoding: string): Promise<Buffer> {
  try {
    return await promisify(zlib.unzip)(bytes, { maxOutputLength: BODY_LIMITS.tensors });
  } catch (error) {
    const message = `The body in the encoding "${encoding}" can't be unpacked: ${messageOf(error)}.`;
    throw invalid(message, `Use gzip or deflate, for up to ${BODY_LIMITS.tensors} bytes.`);
  }
}

async function decodeInThread(workerData: ThreadData, signal: AbortSignal): Promise<Decoded> {
  signal.throwIfAborted();
  const entry = packagePath('dist/main/api/kserve/decoding-thread.js');
  const thread = new Worker(entry, { execArgv: [], workerData });
  const answered = once(thread, 'message', { signal }).finally(() => thread.terminate());
  const [answer] = (await answered) as [Decoded | { error: unknown; param?: string }];
  if ('error' in answer) throw StagecoachError.fromBody(answer.error, answer.param);
  return answer;
}

export function kserveRoutes(app: FastifyInstance, host: Host, intake: Intake): void {
  takeBytes(app);
  // Bodies are unzipped, and large JSON is parsed, one at a time: both take far more memory than
  // the body that the intake has counted.
  const heavyWork = new SerialQueue();
  const decode = async (http: FastifyRequest, reply: FastifyReply): Promise<Decoded> => {
    const { 'content-encoding': encoding = 'identity', [HEADER_LENGTH]: stated } = http.headers;
    let body = bytesOfBody(http);
    if (encoding !== 'identity') {
      const signal = clientGone(reply);
      body = await heavyWork.run(() => {
        signal.throwIfAborted();
        return unzip(body, encoding);
      });
      const refusal = intake.hold(reply, body.length);
      if (refusal) throw refusal;
    }
    const headerBytes = Number(stated ?? body.length);
    return headerBytes > BODY_LIMITS.json
      ? heavyWork.run(() => decodeInThread({ body, headerBytes }, clientGone(reply)))
      : decodeInferRequest(body, headerBytes);
  };
  const bytesOfJson = async (pieces: Iterable<string>, reply: FastifyReply): Promise<Buffer[]> => {
    const signal = clientGone(reply);
    const buffers: Buffer[] = [];
    for (const piece of pieces) {
      intake.holdReply(reply, piece.length);
      buffers.push(Buffer.from(piece));
      // A large reply takes seconds to write out, and the host has others to serve.
      if (piece.length > 16 * KIB) await nextTurn(undefined, { signal });
    }
    return buffers;
  };
  app.setErrorHandler((thrown, request, reply) =>
    reply.send({ error: failWith(thrown, request, reply).error.message }),
  );
  const targetOf = async ({ params }: ModelRequest): Promise<Target> => {
    await host.track(undefined, (signal) => host.library.borrowTarget(params.name, signal));
    if ((params.version ?? '1') === '1') return targetNamed(host.store, params.name);
    const message = `There is no version "${params.version ?? ''}".`;
    throw new StagecoachError('model_not_found', message, 'Every model has the one version "1".');
  };
  const get = (path: string, summary: string, handler: Handler): unknown =>
    app.get(path, documented(summary, OWN_ERRORS), handler);
  const inference = documented('Runs a graph, by the Open Inference Protocol', {
    ...OWN_ERRORS,
    body: { 'application/json': inferRequestSchema, ...BYTES },
    reply: { 'application/json': z.unknown(), ...BYTES },
  });

  const server = { name: 'stagecoach', version: VERSION, extensions: ['binary_tensor_data'] };
  get('/v2', "The server's name and extensions", () => server);
  get('/v2/health/live', 'Whether the server is up', () => ({ live: true }));
  get('/v2/health/ready', 'Whether it takes requests', () => ({ ready: true }));
  for (const path of ['/v2/models/:name', '/v2/models/:name/versions/:version']) {
    get(path, "A graph's inputs and outputs", async (request) => {
      const { inputs, outputs } = await targetOf(request);
      return {
        name: request.params.name,
        versions: ['1'],
        platform: 'onnx_onnxv1',
        inputs: inputs.map(describe),
        outputs: outputs.map(describe),
      };
    });
    get(`${path}/ready`, '200 if the graph is loaded or could be', async (request, reply) => {
      const ready = await host.routes.canServe((await targetOf(request)).model);
      return reply.code(ready ? 200 : 400).send({ name: request.params.name, ready });
    });
    app.post(`${path}/infer`, inference, async (http: ModelRequest, reply) => {
      const target = await targetOf(http);
      const { request, inputs } = await decode(http, reply);
      checkInputs(target.inputs, inputs);
      const outputs = await host.track(clientGone(reply), (signal) =>
        host.routes.use(target.model, { signal }, (route) =>
          runTarget(route, target, inputs, signal),
        ),
      );
      intake.holdReply(reply, sum(outputs.map(({ data }) => data.length)));
      const { header, binary } = encodeInferReply(http.params.name, request, outputs);
      const json = await bytesOfJson(header, reply);
      const jsonBytes = sum(json.map(({ length }) => length));
      const bytes = jsonBytes + sum(binary.map(({ length }) => length));
      if (binary.length > 0) reply.header(HEADER_LENGTH, jsonBytes);
      const parts = [...json, ...binary];
      return reply
        .type(binary.length > 0 ? 'application/octet-stream' : 'application/json')
        .header('content-length', bytes)
        .send(bytes > MIB ? Readable.from(parts) : Buffer.concat(parts));
    });
  }
}
