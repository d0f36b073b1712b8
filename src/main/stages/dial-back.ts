import { randomBytes, timingSafeEqual } from 'node:crypto';
import { once } from 'node:events';
import net from 'node:net';
import { StagecoachError } from '../../shared/errors.ts';
import { FrameStream } from '../../shared/protocol/frame-stream.ts';
import { MAX_TENSOR_BYTES, type Frame } from '../../shared/protocol/frame.ts';
import { helloSchema, type Hello } from '../../shared/protocol/messages.ts';

const MAX_CONNECTIONS = 32;

export interface Greeted {
  readonly frames: FrameStream;
  readonly hello: Hello;
}

function sameText(a: string, b: string): boolean {
  const [first, second] = [Buffer.from(a), Buffer.from(b)];
  return first.length === second.length && timingSafeEqual(first, second);
}

/** The port to which a new worker connects. A connection with a wrong hello is closed, and the wait goes on. */
export class DialBack {
  readonly token = randomBytes(16).toString('hex');
  readonly greeted: Promise<Greeted>;
  /** Why the last connection was turned away, to explain a worker that never arrives. */
  lastRefusal: string | undefined;

  private readonly server = net.createServer({ noDelay: true });
  private readonly strangers = new Set<FrameStream>();

  /** Our own workers show a `secret`. An outside worker must run under this host's account. */
  constructor(
    private readonly proof:
      | { readonly secret: string }
      | { readonly isOfAnotherAccount: (fromPort: number, toPort: number) => boolean },
  ) {
    this.server.maxConnections = MAX_CONNECTIONS;
    this.greeted = new Promise((resolve) => {
      this.server.on('connection', (socket) => this.admit(socket, resolve));
    });
  }

  async listen(): Promise<number> {
    await once(this.server.listen(0, '127.0.0.1'), 'listening');
    return (this.server.address() as net.AddressInfo).port;
  }

  close(): void {
    this.server.close();
    for (const stranger of this.strangers) this.turnAway(stranger, 'it came too late');
  }

  private admit(socket: net.Socket, resolve: (greeted: Greeted) => void): void {
    const frames = new FrameStream(socket, 0);
    this.strangers.add(frames);
    frames.onBadFrame = (error) => {
      this.lastRefusal = error.message;
    };
    frames.ended.addEventListener('abort', () => this.strangers.delete(frames));
    frames.onFrame = (frame) => {
      const hello = this.check(frame, socket);
      if (typeof hello === 'string') {
        this.lastRefusal = `A connection was turned away: ${hello}.`;
        this.turnAway(frames, hello);
        return;
      }
      this.strangers.delete(frames);
      frames.allowTensorBytes(MAX_TENSOR_BYTES);
      resolve({ frames, hello });
    };
  }

  /** The hello, or what is wrong with it. */
  private check(
    { op, body }: Frame,
    { remotePort = 0, localPort = 0 }: net.Socket,
  ): Hello | string {
    if (op !== 'hello') return 'its first frame was no hello';
    const hello = helloSchema.safeParse(body).data;
    if (!hello || !sameText(hello.token, this.token)) return 'its hello had a wrong token';
    const { proof } = this;
    if ('secret' in proof)
      return sameText(hello.secret ?? '', proof.secret)
        ? hello
        : "its hello lacked the host's secret";
    return proof.isOfAnotherAccount(remotePort, localPort) ? "it was another account's" : hello;
  }

  private turnAway(frames: FrameStream, reason: string): void {
    frames.close(new StagecoachError('unauthorized', reason, ''));
  }
}
