// These packages ship no types. This is the part of them that we use.

declare module '@hyperswarm/secret-stream' {
  import { EventEmitter } from 'node:events';
  import type { Duplex } from 'node:stream';

  export interface KeyPair {
    publicKey: Buffer;
    secretKey: Buffer;
  }

  type PacketListener = (packet: Buffer, from: { port: number; host: string }) => void;

  /** A socket of UDX, the transport under the DHT's streams. */
  export interface UdpSocket {
    on(event: 'message', listener: PacketListener): void;
    off(event: 'message', listener: PacketListener): void;
    trySend(packet: Buffer, port: number, host: string): void;
  }

  export default class SecretStream extends EventEmitter {
    static keyPair(seed: Buffer): KeyPair;
    constructor(isInitiator: boolean, rawStream: Duplex, options: { keyPair: KeyPair });
    readonly isInitiator: boolean;
    readonly connected: boolean;
    readonly destroyed: boolean;
    /** Over the DHT it is set once the stream has opened, and has the three fields. */
    readonly rawStream: Duplex & { remoteHost?: string; remotePort?: number; socket?: UdpSocket };
    /** Resolves with whether the handshake succeeded. The two fields below are set then. */
    readonly opened: Promise<boolean>;
    readonly remotePublicKey: Buffer;
    readonly handshakeHash: Buffer;
    /** What has been written, and not yet passed to the raw stream. */
    readonly _writableState: { buffered: number; queue: { length: number } };
    setKeepAlive(intervalMs: number): void;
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
    destroy(): void;
    /** Gets whatever the reading of a message throws. */
    _safeDestroy(error: unknown): void;
    /** Reads the other side's opening of a channel. */
    _onopensession(state: unknown): unknown;
  }
}

declare module 'hyperdht' {
  import { EventEmitter } from 'node:events';
  import type { default as SecretStream, KeyPair } from '@hyperswarm/secret-stream';

  interface Options {
    keyPair?: KeyPair;
    host?: string;
    port?: number;
    anyPort?: boolean;
    ephemeral?: boolean;
    firewalled?: boolean;
  }

  interface Server {
    readonly relayAddresses: unknown[];
    listen(keyPair: KeyPair): Promise<unknown>;
    refresh(): void;
    close(): Promise<void>;
  }

  interface Query extends AsyncIterable<{ peers: { publicKey: Buffer }[] }> {
    finished(): Promise<void>;
  }

  export default class HyperDHT extends EventEmitter {
    static readonly BOOTSTRAP: string[];
    static bootstrapper(port: number, host: string, options: Options): HyperDHT;
    constructor(options: Options & { bootstrap: string[] });
    readonly firewalled: boolean;
    readonly nodes: { length: number };
    fullyBootstrapped(): Promise<void>;
    /** Resolves when it has its sockets. */
    bind(): Promise<void>;
    /** Where it accepts connections. Null until it has bound its sockets. */
    localAddress(): { port: number } | null;
    /** Private, so a later version may lack it. */
    _updateNetworkState?(onlyFirewall: boolean): Promise<boolean>;
    connect(
      key: Buffer,
      options?: { reusableSocket: boolean; relayThrough: Buffer | null },
    ): SecretStream;
    createServer(
      options: {
        /** True refuses. */
        firewall?: (key: Buffer) => boolean;
        reusableSocket?: boolean;
        relayThrough?: () => Buffer | null;
      },
      onConnection: (stream: SecretStream) => void,
    ): Server;
    createRawStream(options: object): unknown;
    lookup(topic: Buffer): Query;
    announce(topic: Buffer, keyPair: KeyPair, relayAddresses: unknown[]): Query;
    destroy(options: { force: boolean }): Promise<void>;
  }
}

declare module 'blind-relay' {
  import type { EventEmitter } from 'node:events';
  import type { default as SecretStream, UdpSocket } from '@hyperswarm/secret-stream';

  export interface StreamOptions {
    /** Hears from where the stream's first packet came, and calls its `connect`. */
    readonly firewall: (socket: UdpSocket, port: number, host: string) => unknown;
  }

  const blindRelay: {
    Server: new (options: { createStream: (options: StreamOptions) => unknown }) => {
      accept(stream: SecretStream, options: { id: Buffer }): EventEmitter;
    };
  };
  export default blindRelay;
}
