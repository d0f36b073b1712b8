import koffi from 'koffi';
import { callAsync, type NativeFunction } from '../../../shared/native.ts';
import { ignore, SerialQueue } from '../../../shared/waiting.ts';

const EXTENSION = 'MIT-SCREEN-SAVER';
const QUERY_EXTENSION = 98;
const QUERY_INFO = 1;
const REPLY_BYTES = 32;
const REQUEST_CHECKED = 1;

const IOVEC = koffi.struct({ base: 'void *', length: 'size_t' });
const REQUEST = koffi.struct({ count: 'size_t', ext: 'void *', opcode: 'uint8', isvoid: 'uint8' });
const SCREENS = koffi.struct({ data: 'void *', rem: 'int', index: 'int' });

type Xcb = Record<
  'connect' | 'disconnect' | 'hasError' | 'setup' | 'screens' | 'send' | 'reply' | 'free',
  NativeFunction
>;

/** XCB rather than Xlib, which ends the whole process when its server goes away. */
function loadXcb(): Xcb | undefined {
  try {
    const xcb = koffi.load('libxcb.so.1');
    const [vector, request] = [koffi.pointer(IOVEC), koffi.pointer(REQUEST)];
    return {
      connect: xcb.func('void *xcb_connect(str, void *)'),
      disconnect: xcb.func('void xcb_disconnect(void *)'),
      hasError: xcb.func('int xcb_connection_has_error(void *)'),
      setup: xcb.func('void *xcb_get_setup(void *)'),
      screens: xcb.func('xcb_setup_roots_iterator', SCREENS, ['void *']),
      send: xcb.func('xcb_send_request', 'uint', ['void *', 'int', vector, request]),
      reply: xcb.func('void *xcb_wait_for_reply(void *, uint, void *)'),
      free: koffi.load(null).func('void free(void *)'),
    };
  } catch {
    return undefined;
  }
}

/** The time since the last input, from the X server's screensaver extension. */
export class X11Input {
  private readonly xcb: Xcb | undefined;
  private readonly display: string;
  private readonly turns = new SerialQueue();
  private connection: unknown;
  private opcode: number | undefined;

  constructor({ DISPLAY = '', WAYLAND_DISPLAY, XDG_SESSION_TYPE }: NodeJS.ProcessEnv) {
    this.display = DISPLAY;
    // Xwayland sees only what X programs get, and a forwarded display is another PC's.
    const seesAll = DISPLAY.startsWith(':') && !WAYLAND_DISPLAY && XDG_SESSION_TYPE !== 'wayland';
    this.xcb = seesAll ? loadXcb() : undefined;
  }

  idleSeconds(): Promise<number | undefined> {
    const { xcb } = this;
    return this.turns.run(async () => {
      if (xcb && !this.connection) await this.connect(xcb);
      if (!xcb || this.opcode === undefined) return undefined;
      const request = Buffer.from([0, QUERY_INFO, 0, 0, 0, 0, 0, 0]);
      const { data: screen } = xcb.screens(xcb.setup(this.connection)) as { data: bigint };
      request.writeUInt32LE(koffi.decode.uint32(screen), 4);
      const reply = await this.ask(xcb, this.opcode, request);
      // A server that has gone is not tried again: the next one may be another user's.
      if (!reply) this.opcode = undefined;
      return reply && reply.readUInt32LE(16) / 1000;
    });
  }

  close(): void {
    this.turns
      .run(() => {
        if (this.connection) this.xcb?.disconnect(this.connection);
        this.connection = this.opcode = undefined;
      })
      .catch(ignore);
  }

  private async connect(xcb: Xcb): Promise<void> {
    this.connection = await callAsync(xcb.connect, this.display, null);
    if (xcb.hasError(this.connection) !== 0) return;
    const header = Buffer.from([0, 0, 0, 0, EXTENSION.length, 0, 0, 0]);
    const request = Buffer.concat([header, Buffer.from(EXTENSION)]);
    const reply = await this.ask(xcb, QUERY_EXTENSION, request);
    this.opcode = reply?.[8] ? reply[9] : undefined;
  }

  /** Builds a request by hand, since few desktops have the extension's library. XCB adds opcode and length. */
  private async ask(xcb: Xcb, opcode: number, request: Buffer): Promise<Buffer | undefined> {
    const size = koffi.sizeof(IOVEC);
    // The buffer holds two spare iovecs that XCB wants, the iovec of the request, and the request.
    const vector = Buffer.concat([Buffer.alloc(3 * size), request]).subarray(2 * size);
    const base = koffi.address(vector.subarray(size));
    koffi.encode(vector, IOVEC, { base, length: request.length });
    const kind = { count: 1, ext: null, opcode, isvoid: 0 };
    const sequence: unknown = xcb.send(this.connection, REQUEST_CHECKED, vector, kind);
    const reply = await callAsync(xcb.reply, this.connection, sequence, null);
    if (!reply) return undefined;
    const bytes = Buffer.from(koffi.decode(reply, 'uint8', REPLY_BYTES) as Uint8Array);
    xcb.free(reply);
    return bytes;
  }
}
