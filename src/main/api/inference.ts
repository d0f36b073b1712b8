import { Readable } from 'node:stream';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { promisify } from 'node:util';
import zlib from 'node:zlib';
import type { FastifyInstance, FastifyReply, FastifyRequest } from 'fastify';
import { messageOf, StagecoachError } from '../../shared/errors.ts';
import { sum } from '../../shared/lists.ts';
import { KIB, MIB } from '../../shared/sizes.ts';
import type { TensorInfo } from '../../shared/tensor.ts';
import { SerialQueue } from '../../shared/waiting.ts';
import { checkInputs, runTarget } from '../engine/run-graph.ts';
import type { Host } from '../host.ts';
import { targetNamed, type Target } from '../models/target.ts';
import { VERSION } from '../programs/installation.ts';
import { BODY_LIMITS, bytesOfBody, takeBytes } from './bodies.ts';
import { failureOf } from './failures.ts';
import { datatypeOf, decodeInferRequest, encodeInferReply } from './inference-wire.ts';
import type { Intake } from './intake.ts';
import { clientGone } from './streaming.ts';

const HEADER_LENGTH = 'inference-header-content-length';

type ModelRequest = FastifyRequest<{ Params: { name: string; version?: string } }>;

function describe({ name, dtype, shape }: TensorInfo): object {
  const sizes = shape?.map((size) => (typeof size === 'number' ? size : -1)) ?? [-1];
  return { name, datatype: dtype ? datatypeOf(dtype) : 'BYTES', shape: sizes };
}

function unzip(bytes: Buffer, encoding: string): Promise<Buffer> {
  return promisify(zlib.unzip)(bytes, { maxOutputLength: BODY_LIMITS.tensors }).catch(
    (error: unknown) => {
      const message = `The body in the encoding "${encoding}" can't be unpacked: ${messageOf(error)}.`;
      throw new StagecoachError(
        'invalid_request',
        message,
        `Use gzip or deflate, for up to ${BODY_LIMITS.tensors} bytes.`,
      );
    },
  );
}

/** The Open Inference Protocol (KServe v2), for any graph and for each stage of a stage graph. */
export function inferenceRoutes(app: FastifyInstance, host: Host, intake: Intake): void {
  takeBytes(app);
  // One at a time, as a body's real size is known only afterwards.
  const unpacking = new SerialQueue();
  const contentOf = async (request: FastifyRequest, reply: FastifyReply): Promise<Buffer> => {
    const encoding = request.headers['content-encoding'] ?? 'identity';
    if (encoding === 'identity') return bytesOfBody(request);
    const signal = clientGone(reply);
    const content = await unpacking.run(() => {
      signal.throwIfAborted();
      return unzip(bytesOfBody(request), encoding);
    });
    const refusal = intake.hold(reply, content.length);
    if (refusal) throw refusal;
    return content;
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
  // This protocol's errors are a plain string.
  app.setErrorHandler((error, request, reply) => {
    const { status, body } = failureOf(error, request, reply);
    return reply.code(status).send({ error: body.error.message });
  });
  const targetOf = async ({ params }: ModelRequest): Promise<Target> => {
    await host.track(undefined, (signal) => host.library.borrowTarget(params.name, signal));
    if ((params.version ?? '1') === '1') return targetNamed(host.store, params.name);
    throw new StagecoachError(
      'model_not_found',
      `There is no version "${params.version ?? ''}".`,
      'Every model has the one version "1".',
    );
  };

  app.get('/v2', () => ({
    name: 'stagecoach',
    version: VERSION,
    extensions: ['binary_tensor_data'],
  }));
  app.get('/v2/health/live', () => ({ live: true }));
  app.get('/v2/health/ready', () => ({ ready: true }));
  for (const path of ['/v2/models/:name', '/v2/models/:name/versions/:version']) {
    app.get(path, async (request: ModelRequest) => {
      const { inputs, outputs } = await targetOf(request);
      const { name } = request.params;
      return {
        name,
        versions: ['1'],
        platform: 'onnx_onnxv1',
        inputs: inputs.map(describe),
        outputs: outputs.map(describe),
      };
    });
    app.get(`${path}/ready`, async (request: ModelRequest, reply) => {
      const ready = await host.routes.canServe((await targetOf(request)).model);
      return reply.code(ready ? 200 : 400).send({ name: request.params.name, ready });
    });
    app.post(`${path}/infer`, async (http: ModelRequest, reply) => {
      const target = await targetOf(http);
      const stated = http.headers[HEADER_LENGTH];
      const { request, inputs } = decodeInferRequest(
        await contentOf(http, reply),
        stated === undefined ? undefined : Number(stated),
      );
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
