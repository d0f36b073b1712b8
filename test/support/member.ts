import { randomBytes, randomUUID } from 'node:crypto';
import SecretStream from '@hyperswarm/secret-stream';
import { onTestFinished } from 'vitest';
import { z } from 'zod';
import { Home } from '../../src/main/home/home.ts';
import { Connection } from '../../src/main/network/links/connection.ts';
import { tcpWay } from '../../src/main/network/links/tcp.ts';
import { decodeInvite } from '../../src/main/network/members/invite.ts';
import { Membership } from '../../src/main/network/members/membership.ts';
import { HELLO, LINK_VERSION, MEMBERS } from '../../src/main/network/methods.ts';
import { newFolder } from './folders.ts';

/** A method whose bodies this side does not check. */
export const unchecked = (name: string) => ({ name, request: z.any(), reply: z.any() });

/** One message of the encrypted stream, past this side's protomux. */
export const writeRaw = ({ stream }: Connection, ...pieces: Uint8Array[]) =>
  (stream as unknown as NodeJS.WritableStream).write(Buffer.concat(pieces));

/** What protomux puts before a message of the first channel. */
export const FIRST_CHANNEL = Uint8Array.of(1, 0);

/** A key that has the invite, and says to the host at `address` whatever the test likes. */
export function memberOf(address: string, invite: string) {
  const keyPair = SecretStream.keyPair(randomBytes(32));
  const id = keyPair.publicKey.toString('hex');
  const membership = Membership.join(new Home(newFolder()), id, decodeInvite(invite));
  const connect = async () => {
    const stream = await tcpWay(address, keyPair).open(new AbortController().signal);
    const connection = new Connection(stream);
    // A busy machine must not look like a lost link.
    connection.relax();
    stream.setKeepAlive(500);
    onTestFinished(() => connection.close());
    return connection;
  };
  const greet = async (purpose: 'control' | 'bulk', link: string = randomUUID()) => {
    const connection = await connect();
    const proof = membership.proof(connection.stream.handshakeHash, 'dialler');
    await connection.request(HELLO, { version: LINK_VERSION, link, purpose, proof });
    return connection;
  };
  const link = async () => {
    const name = randomUUID();
    const control = await greet('control', name);
    const bulk = await greet('bulk', name);
    control.handle(MEMBERS, () => ({ epoch: 0, members: [] }));
    await control.request(MEMBERS, { epoch: 0, digest: 'none' });
    return { control, bulk };
  };
  return { id, keyPair, connect, greet, link };
}
