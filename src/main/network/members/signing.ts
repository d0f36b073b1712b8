import { createPrivateKey, createPublicKey, sign, verify } from 'node:crypto';
import type { KeyPair } from '@hyperswarm/secret-stream';
import { z } from 'zod';
import { pack } from '../../../shared/packing.ts';

export const bytesSchema = z.custom<Uint8Array>((value) => value instanceof Uint8Array);

/** A MessagePack value that any member can pass on, and none can change. */
export const signedSchema = z.object({ body: bytesSchema, signature: bytesSchema });
export type Signed = z.infer<typeof signedSchema>;

/** Signed along with the body, so that one kind of value can't pass for another. */
type Purpose = 'roster' | 'advert';

const CURVE = { kty: 'OKP', crv: 'Ed25519' };

function messageOf(purpose: Purpose, body: Uint8Array): Buffer {
  return Buffer.concat([Buffer.from(`stagecoach/${purpose}/`), body]);
}

export function signValue(keyPair: KeyPair, purpose: Purpose, value: unknown): Signed {
  const x = keyPair.publicKey.toString('base64url');
  const d = keyPair.secretKey.subarray(0, 32).toString('base64url');
  const key = createPrivateKey({ format: 'jwk', key: { ...CURVE, x, d } });
  // A copy, as the packer's result holds on to its whole buffer.
  const body = new Uint8Array(pack(value));
  return { body, signature: sign(null, messageOf(purpose, body), key) };
}

export function isSignedBy(id: string, purpose: Purpose, { body, signature }: Signed): boolean {
  const x = Buffer.from(id, 'hex').toString('base64url');
  const key = createPublicKey({ format: 'jwk', key: { ...CURVE, x } });
  return verify(null, messageOf(purpose, body), key, signature);
}
