// These packages ship no types. This is the part of them that we use.

declare module '@hyperswarm/secret-stream' {
  import { EventEmitter } from 'node:events';
  import type { Duplex } from 'node:stream';

  export interface KeyPair {
    publicKey: Buffer;
    secretKey: Buffer;
  }

  export default class SecretStream extends EventEmitter {
    static keyPair(seed: Buffer): KeyPair;
    constructor(isInitiator: boolean, rawStream: Duplex, options: { keyPair: KeyPair });
    readonly isInitiator: boolean;
    /** Resolves with whether the handshake succeeded. The two fields below are set then. */
    readonly opened: Promise<boolean>;
    readonly remotePublicKey: Buffer;
    readonly handshakeHash: Buffer;
    setKeepAlive(intervalMs: number): void;
    setTimeout(timeoutMs: number): void;
    destroy(): void;
    end(): void;
  }
}

declare module 'protomux' {
  import type SecretStream from '@hyperswarm/secret-stream';

  export interface Channel {
    readonly messages: readonly { send(bytes: Uint8Array): boolean }[];
    open(): void;
    close(): void;
  }

  export default class Protomux {
    constructor(stream: SecretStream);
    createChannel(options: {
      protocol: string;
      id?: Buffer;
      messages: { encoding: unknown; onmessage: (bytes: Uint8Array) => void }[];
      onclose?: () => void;
      ondrain?: () => void;
    }): Channel | null;
    pair(match: { protocol: string }, onRequest: (id: Buffer | null) => void): void;
  }
}
