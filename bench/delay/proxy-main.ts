// A TCP proxy on loopback that holds all bytes for half a round trip, in both directions. A
// connection begins with the port that it wants. It prints its own port, and ends with its input.
import { once } from 'node:events';
import net from 'node:net';

const LOOPBACK = '127.0.0.1';
const oneWayMs = Number(process.argv[2]) / 2;
/** Timers are off by a millisecond, which over three one-way trips is all the slack that the target leaves. */
const TIMER_MARGIN_MS = 2;
/** The rest is slept in pieces: a busy loop would take a core from the workers. */
const NAP_MS = 0.2;
/** Waking takes time too, so the very end is not slept. */
const AWAKE_MS = 0.2;
const neverSignalled = new Int32Array(new SharedArrayBuffer(4));

/** In the order in which they are due, as the delay is the same for all. */
const waiting: { dueMs: number; act: () => void }[] = [];

function actWhenDue(): void {
  while (waiting[0] && waiting[0].dueMs <= performance.now()) waiting.shift()?.act();
  if (!waiting[0]) return;
  const leftMs = waiting[0].dueMs - performance.now();
  if (leftMs > TIMER_MARGIN_MS) {
    setTimeout(actWhenDue, leftMs - TIMER_MARGIN_MS);
    return;
  }
  if (leftMs > AWAKE_MS) Atomics.wait(neverSignalled, 0, 0, Math.min(leftMs - AWAKE_MS, NAP_MS));
  setImmediate(actWhenDue);
}

function later(act: () => void): void {
  if (waiting.push({ dueMs: performance.now() + oneWayMs, act }) === 1) actWhenDue();
}

function forward(from: net.Socket, to: net.Socket): void {
  from.on('data', (bytes) => later(() => to.write(bytes) || from.pause()));
  to.on('drain', () => from.resume());
  from.on('close', () => later(() => to.end()));
}

const server = net.createServer({ noDelay: true }, (caller) => {
  caller.on('error', () => caller.destroy());
  caller.once('readable', () => {
    const port = (caller.read(2) as Buffer | null)?.readUInt16BE();
    if (port === undefined) return void caller.destroy();
    const callee = net.connect({ host: LOOPBACK, port, noDelay: true });
    callee.on('error', () => callee.destroy());
    forward(caller, callee);
    forward(callee, caller);
    caller.resume();
  });
});
await once(server.listen(0, LOOPBACK), 'listening');
console.log((server.address() as net.AddressInfo).port);
process.stdin.on('end', () => process.exit(0)).resume();
