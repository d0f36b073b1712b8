import { createHash } from 'node:crypto';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { pack, unpack } from '../../../shared/packing.ts';
import { addressSchema, discoverySchema } from '../../../shared/settings.ts';

const PREFIX = 'stagecoach://join/';
const VERSION = 1;
const CHECKSUM_BYTES = 4;
/** The most values that are unpacked from an invite. The fullest one has 58. */
const MAX_VALUES = 1024;

export const keySchema = z.string().regex(/^[0-9a-f]{64}$/);

export const inviteSchema = z.object({
  founder: keySchema,
  epoch: z.int().nonnegative(),
  secret: keySchema,
  discovery: discoverySchema,
  /** Where the inviting host accepts links. */
  addresses: z.array(addressSchema).max(16),
  /** The DHT's first nodes. With none, `internet` uses the public ones. */
  bootstrap: z.array(addressSchema).max(16).default([]),
  relays: z.array(keySchema).max(16).default([]),
  /** Members find each other by this tag in every epoch. In epoch 0 it is derived from the secret. */
  tag: keySchema.optional(),
});
export type Invite = z.infer<typeof inviteSchema>;

function checksumOf(bytes: Uint8Array): Buffer {
  return createHash('sha256').update(bytes).digest().subarray(0, CHECKSUM_BYTES);
}

export function tagOf({ epoch, tag, secret }: Invite): string {
  if (epoch > 0 && tag !== undefined) return tag;
  return createHash('sha256').update(`stagecoach/tag/${secret}`).digest('hex');
}

export function isSameNetwork(one: Invite, other: Invite): boolean {
  return one.founder === other.founder && tagOf(one) === tagOf(other);
}

export function encodeInvite(invite: Invite): string {
  const raw = (key: string): Buffer => Buffer.from(key, 'hex');
  const fields = pack([
    VERSION,
    raw(invite.founder),
    invite.epoch,
    raw(invite.secret),
    invite.discovery,
    invite.addresses,
    invite.bootstrap,
    invite.relays.map(raw),
    ...(invite.tag === undefined ? [] : [raw(invite.tag)]),
  ]);
  return PREFIX + Buffer.concat([fields, checksumOf(fields)]).toString('base64url');
}

/** Tolerates what mail and chat programs do to a link: quotes around it, and line breaks in it. */
export function decodeInvite(text: string): Invite {
  const invalid = (reason: string, remedy = 'Copy the whole invite again.'): StagecoachError =>
    new StagecoachError('invite_invalid', `That invite is not valid: ${reason}.`, remedy);
  const code = /stagecoach:\/\/join\/([\w-]+)/i.exec(text.replace(/\s+/g, ''))?.[1];
  if (code === undefined) throw invalid(`it does not start with ${PREFIX}`);
  const bytes = Buffer.from(code, 'base64url');
  const fields = bytes.subarray(0, -CHECKSUM_BYTES);
  const isWhole = checksumOf(fields).equals(bytes.subarray(-CHECKSUM_BYTES));
  if (!isWhole || bytes.toString('base64url') !== code)
    throw invalid('it is cut short or mistyped');
  try {
    const [version, founder, epoch, secret, discovery, addresses, bootstrap, relays = [], tag] = z
      .array(z.unknown())
      .parse(unpack(fields, MAX_VALUES));
    const hex = (key: unknown): string =>
      Buffer.from(z.instanceof(Uint8Array).parse(key)).toString('hex');
    z.literal(VERSION).parse(version);
    return inviteSchema.parse({
      founder: hex(founder),
      epoch,
      secret: hex(secret),
      discovery,
      addresses,
      bootstrap,
      relays: z.array(z.unknown()).parse(relays).map(hex),
      tag: tag === undefined ? tag : hex(tag),
    });
  } catch {
    throw invalid('another version of Stagecoach made it', 'Update Stagecoach on both PCs.');
  }
}
