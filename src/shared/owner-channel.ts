// How the owner's window, page and commands talk to a host over HTTP. Whoever listens on a stopped
// host's port must learn nothing, so the token is never sent: each call starts with a hello that only
// a holder of the token can answer, and is then encrypted with a key that serves this call alone.
// The ciphers are JavaScript, because a page served over plain HTTP has no `crypto.subtle`.
import { chacha20poly1305, xchacha20poly1305 } from '@noble/ciphers/chacha.js';
import { bytesToHex, hexToBytes, managedNonce, utf8ToBytes } from '@noble/ciphers/utils.js';
import { hkdf } from '@noble/hashes/hkdf.js';
import { sha256 } from '@noble/hashes/sha2.js';
import { pack, unpack } from './packing.ts';
import { MIB } from './sizes.ts';

export const BRIDGE_CONTENT_TYPE = 'application/vnd.msgpack';
/** Carries the hello in a request, and the greeting in its reply. */
export const HELLO_HEADER = 'stagecoach-hello';
export const TICKET_HEADER = 'stagecoach-ticket';
export const KEY_BYTES = 32;

/** A message is encrypted in pieces, so that a large one does not hold up everything else. */
const PIECE_BYTES = MIB;
const LENGTH_BYTES = 4;

/** A host's answer to a hello. */
export interface Greeting {
  /** Admits one call, which is encrypted with `callKey`. */
  readonly ticket: string;
  readonly callKey: Uint8Array;
  /** A hello may be made with either of these. The run's key is worthless once the host has stopped. */
  readonly ownerKey: Uint8Array;
  readonly runKey: Uint8Array;
  /** Where the host itself listens, whatever forwards to it. */
  readonly port: number;
}

export function ownerKeyOf(token: string): Uint8Array {
  return hkdf(sha256, utf8ToBytes(token), undefined, utf8ToBytes('stagecoach owner'), KEY_BYTES);
}

const withRandomNonce = managedNonce(xchacha20poly1305);

function decrypted(key: Uint8Array, hex: string, context: string): Uint8Array | undefined {
  try {
    return withRandomNonce(key, utf8ToBytes(context)).decrypt(hexToBytes(hex));
  } catch {
    return undefined;
  }
}

export function makeHello(key: Uint8Array): string {
  return bytesToHex(withRandomNonce(key, utf8ToBytes('hello')).encrypt(new Uint8Array()));
}

export function isHelloOf(key: Uint8Array, hello: string): boolean {
  return decrypted(key, hello, 'hello') !== undefined;
}

/** A greeting is sealed for one hello, so replaying an old greeting proves nothing. */
export function sealGreeting(key: Uint8Array, hello: string, greeting: Greeting): string {
  return bytesToHex(withRandomNonce(key, utf8ToBytes(hello)).encrypt(pack(greeting)));
}

/** Undefined unless a holder of the key has made it for this hello. */
export function openGreeting(key: Uint8Array, hello: string, hex: string): Greeting | undefined {
  const packed = decrypted(key, hex, hello);
  return packed && (unpack(packed) as Greeting);
}

/** One direction of one call. `length` is that of the message which the piece belongs to. */
export interface Cipher {
  readonly tagBytes: number;
  seal(piece: Uint8Array, length: number): Uint8Array;
  open(piece: Uint8Array, length: number): Uint8Array;
}

export const NO_CIPHER: Cipher = { tagBytes: 0, seal: (piece) => piece, open: (piece) => piece };

/** Pieces are numbered, so none can be dropped, repeated or moved to another command unnoticed. */
export function cipherOf(key: Uint8Array, command: string, side: 'request' | 'reply'): Cipher {
  let count = 0n;
  const next = (length: number): ReturnType<typeof chacha20poly1305> => {
    const nonce = new Uint8Array(12);
    nonce[0] = Number(side === 'reply');
    new DataView(nonce.buffer).setBigUint64(4, count++);
    return chacha20poly1305(key, nonce, utf8ToBytes(`${length} ${command}`));
  };
  return {
    tagBytes: 16,
    seal: (piece, length) => next(length).encrypt(piece),
    open: (piece, length) => next(length).decrypt(piece),
  };
}

/** A message on the wire: its length as a big-endian uint32, then its pieces. Even an empty message has a piece. */
export function* piecesOf(message: Uint8Array, cipher: Cipher): Generator<Uint8Array> {
  const header = new Uint8Array(LENGTH_BYTES);
  new DataView(header.buffer).setUint32(0, message.length);
  yield header;
  for (let start = 0; start === 0 || start < message.length; start += PIECE_BYTES)
    yield cipher.seal(message.subarray(start, start + PIECE_BYTES), message.length);
}

/** Reads one message. `take` gives the next `bytes` bytes of the stream. */
export async function readMessage(
  take: (bytes: number) => Promise<Uint8Array>,
  cipher: Cipher,
): Promise<Uint8Array> {
  const header = await take(LENGTH_BYTES);
  const length = new DataView(header.buffer, header.byteOffset, header.length).getUint32(0);
  const pieceAt = async (start: number): Promise<Uint8Array> =>
    cipher.open(await take(Math.min(PIECE_BYTES, length - start) + cipher.tagBytes), length);
  // Nothing is allocated for the stated length until decrypting the first piece has proved it.
  const first = await pieceAt(0);
  const message = new Uint8Array(length);
  message.set(first);
  for (let start = PIECE_BYTES; start < length; start += PIECE_BYTES)
    message.set(await pieceAt(start), start);
  return message;
}
