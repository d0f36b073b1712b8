import { Readable } from 'node:stream';
import type { FastifyInstance } from 'fastify';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import type { Host } from '../../host.ts';
import { parseRequest } from '../bodies.ts';
import { documented } from '../openapi.ts';
import { REMEDY } from './activations.ts';

const bound = z.string('expected an integer').regex(/^-?\d+$/, 'expected an integer');

const downloadQuerySchema = z.object({
  model: z.string().optional().describe("Its name or its id; by default the shard's"),
  shard_start: bound,
  shard_end: bound.describe('The last layer, which is included'),
});

export function downloadRoute(app: FastifyInstance, host: Host): void {
  const options = documented('The shard as a tar that "stagecoach add" imports', {
    query: downloadQuerySchema,
    reply: { 'application/x-tar': z.unknown() },
    replyHeaders: z.object({
      'X-Meshnet-Shard-Checksum': z.string().describe("The tar's SHA-256"),
    }),
  });
  app.get('/v1/shards/download', options, async ({ query }, reply) => {
    const { shard, archive } = await host.shard.load();
    const { id, name } = shard.model;
    const { first, last } = shard.name;
    const asked = parseRequest(downloadQuerySchema, query, 'The query', REMEDY);
    const isThisShard =
      [id, name].includes(asked.model ?? id) &&
      Number(asked.shard_start) === first &&
      Number(asked.shard_end) === last;
    if (!isThisShard) {
      const message = `This host has no such shard. It has layers ${first} to ${last} of "${name}".`;
      throw new StagecoachError('not_found', message, 'Ask for those, or ask another host.');
    }
    const checkShared = (): void => {
      if (!host.store.isPrivate(id)) return;
      const message = `"${name}" is private, so its weights are not given out.`;
      throw new StagecoachError('forbidden', message, 'Its owner can share it.');
    };
    checkShared();
    const checksum = await archive.checksum();
    // A download can take hours, and the owner may make the model private meanwhile.
    async function* whileShared(): AsyncGenerator<Buffer> {
      for await (const chunk of archive.read()) {
        checkShared();
        yield chunk;
      }
    }
    return reply
      .type('application/x-tar')
      .headers({
        'content-length': archive.bytes,
        'content-disposition': `attachment; filename="shard-${first}-${last}.tar"`,
        'X-Meshnet-Shard-Checksum': checksum,
      })
      .send(Readable.from(whileShared(), { objectMode: false }));
  });
}
