import { expect, test } from 'vitest';
import {
  advertOf,
  between,
  capacitiesFor,
  CONTEXT,
  outline,
  randomAdvert,
} from '../bench/made-up-hosts.ts';
import { excessOfSmallCase } from '../bench/planning.ts';
import { estimateBytes, estimateCharge } from '../src/main/machine/estimate.ts';
import { totalBytes } from '../src/main/models/manifest.ts';
import { filesOfPart } from '../src/main/models/part.ts';
import { bytesRead } from '../src/main/models/reads.ts';
import type { Advert } from '../src/main/network/adverts/advert.ts';
import { Costs } from '../src/main/placement/plan/costs.ts';
import { planGaps } from '../src/main/placement/plan/layers.ts';
import { planRoute } from '../src/main/placement/plan/plan.ts';
import { sum } from '../src/shared/lists.ts';
import { seededRandom } from '../src/shared/seeded.ts';
import { GIB, MIB } from '../src/shared/sizes.ts';

const MODEL = outline('Qwen3-14B');
const LAYERS = 40;
const DEMAND = { context: CONTEXT, slots: [1], stages: 1 };
const SMALL = advertOf(4 * GIB, 20e9);
const LARGE = advertOf(32 * GIB, 20e9);

type Peers = Record<string, Advert & { rttMs?: number }>;

const lendersOf = (peers: Peers) =>
  Object.entries(peers).map(([id, advert]) => ({
    id,
    advert,
    rttMs: advert.rttMs ?? 1,
    isRelayed: false,
  }));

function plan(own: Advert, peers: Peers, model = MODEL, demand = DEMAND) {
  const hosts = capacitiesFor(model, own, lendersOf(peers));
  return planRoute(model, demand, hosts.here, hosts.peers);
}

const peersIn = (own: Advert, peers: Peers) => plan(own, peers).flatMap(({ peer }) => peer ?? []);
const storing = (blocks: [number, number][]) => ({
  models: [
    {
      id: MODEL.id,
      name: '',
      kind: '',
      bytes: 0,
      is_added: false,
      dtype: null,
      quantization: null,
      blocks,
    },
  ],
});
const running = (start: number, end: number, active = 0, context = CONTEXT) => ({
  loaded: [
    {
      model: MODEL.id,
      part: { start, end, context, slots: 2 },
      device: 'cpu',
      is_ready: true,
      active_sequences: active,
    },
  ],
});

test('a host that holds the model runs it alone, unless a peer is measured to be much faster', () => {
  expect(plan(LARGE, { equal: LARGE })).toMatchObject([
    { peer: null, part: { start: 0, end: LAYERS + 2 } },
  ]);
  const unmeasured = {
    ...LARGE,
    devices: [{ ...LARGE.devices[0], decode_bytes_per_s: null, prefill_bytes_per_s: null }],
  };
  expect(peersIn(advertOf(32 * GIB, 2e9), { unmeasured })).toEqual([]);
  expect(peersIn(LARGE, { fast: advertOf(32 * GIB, 400e9, storing([[0, 42]])) })).toEqual(['fast']);
});

test('a peer that is slow, far, busy or short of the weights is left out', () => {
  const good = { ...LARGE, ...storing([[0, 42]]) };
  const others = {
    slow: { ...advertOf(32 * GIB, 5e9), ...storing([[0, 42]]) },
    far: { ...good, rttMs: 200 },
    busy: { ...good, loaded: [{ ...running(1, 2, 2).loaded[0], model: 'b'.repeat(64) }] },
    empty: LARGE,
    unwilling: { ...advertOf(32 * GIB, 400e9), approved: [] },
  };
  for (const [name, other] of Object.entries(others))
    expect([name, peersIn(SMALL, { [name]: other, good })]).toEqual([name, ['good']]);
});

test('a lender gets no more layers than fit on its disk, and the refusal names the disk', () => {
  const [cpu] = LARGE.devices;
  const withKernels = [
    { ...cpu, with_kernels: { decode_bytes_per_s: 20e9, prefill_bytes_per_s: 1e11 } },
  ];
  const layersOn = (disk_bytes: number, devices = withKernels) =>
    plan(SMALL, { lender: { ...LARGE, devices, disk_bytes }, slow: advertOf(32 * GIB, 1e9) })
      .filter(({ peer }) => peer === 'lender')
      .flatMap(({ part }) => filesOfPart(MODEL.manifest, part));
  expect(totalBytes(layersOn(32 * GIB))).toBeGreaterThan(4 * GIB);
  expect(totalBytes(layersOn(2 * GIB))).toBeLessThan(2 * GIB);
  expect(totalBytes(layersOn(2 * GIB))).toBeGreaterThan(1.4 * GIB);
  // Without our kernels, it stores an unpacked copy of each layer too.
  expect(totalBytes(layersOn(2 * GIB, [cpu]))).toBeLessThan(GIB);
  expect(() => plan(SMALL, { lender: { ...LARGE, disk_bytes: 2 * GIB } })).toThrow(
    expect.objectContaining({ remedy: expect.stringContaining('lend_disk') }),
  );
});

test('experts take room for all that is stored, and time for what a step reads', () => {
  const blocks = MODEL.manifest.blocks.map((block) => {
    const experts = { bytes: block.read_bytes, count: 128, chosen: 8 };
    return block.layers ? { ...block, experts, read_bytes: block.read_bytes / 16 } : block;
  });
  const sparse = { ...MODEL, manifest: { ...MODEL.manifest, blocks } };
  const part = { start: 1, end: 11, context: CONTEXT, slots: 1 };
  expect(estimateBytes(sparse.manifest, part)).toBe(estimateBytes(MODEL.manifest, part));
  const shareOfTime = (decodeBytesPerS: number, prefillBytesPerS: number) => {
    const device = { id: 'cpu', type: 'cpu', decodeBytesPerS, prefillBytesPerS } as const;
    const [own, dense] = [sparse, MODEL].map(({ manifest }) => Costs.of(manifest));
    return own.computeSeconds(device, 1, 11) / dense.computeSeconds(device, 1, 11);
  };
  expect(shareOfTime(20e9, Infinity)).toBeCloseTo(1 / 16, 6);
  expect(shareOfTime(Infinity, 100e9)).toBeGreaterThan(1.2 / 16);
  const readShares = [1, 2, 256].map(
    (tokens) => bytesRead(blocks[1], tokens) / blocks[1].experts.bytes,
  );
  expect(readShares).toEqual([8 / 128, 15.5 / 128, 1].map((share) => expect.closeTo(share, 6)));

  // Accelerators don't run experts, so a lender that offers only its GPU takes none.
  const gpu = { ...LARGE, devices: [{ ...LARGE.devices[0], type: 'gpu' as const, ep: 'webgpu' }] };
  expect(peersIn(SMALL, { gpu })).toEqual(['gpu']);
  expect(() => plan(SMALL, { gpu }, sparse)).toThrow(/no place/);
});

test('a loaded stage is shared as it is, though its host has no memory left', () => {
  const full = { ...advertOf(0, 20e9), ...running(1, 40, 1, 2 * CONTEXT) };
  expect(plan(SMALL, { full })).toMatchObject([
    { peer: null, part: { start: 0, end: 1 } },
    { peer: 'full', part: full.loaded[0].part },
    { peer: null, part: { start: 40, end: 42 } },
  ]);
  expect(() => plan(SMALL, { short: { ...full, ...running(1, 40, 0, CONTEXT / 2) } })).toThrow(
    /no place/,
  );
});

test('a host takes both ends of a model whose middle a peer has loaded', () => {
  const full = { ...advertOf(0, 20e9), ...running(2, LAYERS) };
  expect(plan(SMALL, { full })).toMatchObject([
    { peer: null, part: { start: 0, end: 2 } },
    { peer: 'full', part: full.loaded[0].part },
    { peer: null, part: { start: LAYERS, end: LAYERS + 2 } },
  ]);
});

test('it stays with a loaded stage while measurements waver', () => {
  const random = seededRandom('waver');
  const wavering = () => advertOf(32 * GIB, between(random, 17e9, 23e9));
  const own = { ...SMALL, max_layers: 0 };
  for (let round = 0; round < 50; round++)
    expect(
      peersIn(own, { other: wavering(), holder: { ...wavering(), ...running(1, 41) } }),
    ).toEqual(['holder']);
});

test("a share too large for any one device of a PC is spread over them, the fastest's filled first", () => {
  const [cpu] = advertOf(8 * GIB, 20e9).devices;
  const gpu = {
    ...cpu,
    id: 'gpu',
    type: 'gpu',
    ep: 'webgpu',
    has_own_memory: true,
    free_bytes: 6 * GIB,
    decode_bytes_per_s: 200e9,
  } as const;
  const parts = plan(
    { ...SMALL, max_layers: 0 },
    { pc: advertOf(20 * GIB, 0, { devices: [cpu, gpu] }) },
  ).filter(({ peer }) => peer);
  expect(parts.map(({ part }) => part.device)).toEqual(['gpu', 'cpu']);
  const { weights_bytes: weights, cache_bytes: cache } = estimateCharge(
    MODEL.manifest,
    parts[0].part,
  ).items;
  expect((weights + cache) / gpu.free_bytes).toSatisfy(
    (share: number) => share > 0.9 && share <= 1,
  );
});

test('without a route it says how much memory is missing, and that much more makes one', () => {
  const peers = { one: advertOf(3 * GIB, 20e9), two: advertOf(2 * GIB, 20e9) };
  const message = (() => {
    try {
      return String(plan(SMALL, peers));
    } catch (error) {
      return (error as Error).message;
    }
  })();
  const missing = Number(/\((\d+) bytes\) of memory is missing/.exec(message)?.[1]);
  expect(peersIn(SMALL, { ...peers, three: advertOf(missing, 20e9) })).toHaveLength(3);
  const tooSmall = advertOf(missing - 1, 20e9);
  expect(() => plan(SMALL, { ...peers, three: tooSmall })).toThrow(/^1 of the 40/);
});

test('only the gap between the stages that remain is placed', () => {
  const { peers } = capacitiesFor(
    MODEL,
    SMALL,
    lendersOf({ a: LARGE, spare: { ...LARGE, ...running(10, 20) } }),
  );
  expect(
    planGaps(
      MODEL,
      [
        [0, 10],
        [20, 42],
      ],
      peers,
      { context: CONTEXT, slots: 1 },
    ),
  ).toMatchObject([{ peer: 'spare', part: { start: 10, end: 20, slots: 2 } }]);
});

/** The model with each layer's block changed. */
const withLayers = (change: (block, layer: number) => object) => ({
  ...MODEL,
  manifest: {
    ...MODEL.manifest,
    blocks: MODEL.manifest.blocks.map((block, index) =>
      block.layers > 0 ? { ...block, ...change(block, index - 1) } : block,
    ),
  },
});
const RECURRENT = { state: [{ kind: 'recurrent', dtype: 'float32', shape: [32, 128, 128] }] };
const HYBRID = withLayers((_, layer) => (layer % 4 === 3 ? {} : RECURRENT));
const NO_LAYERS = { ...SMALL, max_layers: 0 };
const LONG = { ...DEMAND, context: 32_768, slots: [4] };
const needOf = (model, start: number, end: number) =>
  estimateBytes(model.manifest, { start, end, context: LONG.context, slots: 4 });
const sharesOf = (placements) =>
  placements.flatMap(({ peer, part }) => (peer ? `${peer} ${part.start}-${part.end}` : []));

test('a host too small for a layer with keys still takes the recurrent layers between two of them', () => {
  const sizes = { front: [1, 21], small: [21, 24], back: [24, 41] };
  const peers = Object.fromEntries(
    Object.entries(sizes).map(([id, [start, end]]) => [
      id,
      advertOf(needOf(HYBRID, start, end), 20e9),
    ]),
  );
  expect(peers.small.free_bytes).toBeLessThan(needOf(HYBRID, 4, 5));
  const small = plan(NO_LAYERS, peers, HYBRID, LONG).find(({ peer }) => peer === 'small')!.part;
  expect([small.start % 4, small.end - small.start]).toEqual([1, 3]);
});

test("windowed layers are planned as cheap, unless the peer's worker is an outside one", () => {
  const windowed = withLayers(({ state }, layer) =>
    layer < 4 ? {} : { state: state.map((tensor) => ({ ...tensor, window: 1024 })) },
  );
  const exact = advertOf(needOf(windowed, 1, 41), 20e9);
  expect(exact.free_bytes).toBeLessThan(needOf(MODEL, 1, 41) / 3);
  expect(sharesOf(plan(NO_LAYERS, { exact }, windowed, LONG))).toEqual(['exact 1-41']);
  const short = advertOf(exact.free_bytes - 1, 20e9);
  expect(() => plan(NO_LAYERS, { short }, windowed, LONG)).toThrow(/^1 of the 40/);
  const outside = { ...exact, devices: [{ ...exact.devices[0], is_outside: true }] };
  expect(() => plan(NO_LAYERS, { outside }, windowed, LONG)).toThrow(/no place/);
});

test('the faster host gets the layers that a token reads most of, whatever they store', () => {
  const holder = (speed) => advertOf(32 * GIB, speed, { ...storing([[0, 42]]), max_layers: 20 });
  const peers = { fast: holder(100e9), slow: holder(10e9) };
  const sparse = (isSparse) =>
    withLayers((block, layer) => (isSparse(layer) ? { read_bytes: block.read_bytes / 8 } : {}));
  expect(
    sharesOf(
      plan(
        NO_LAYERS,
        peers,
        sparse((layer) => layer < 20),
      ),
    ),
  ).toEqual(['slow 1-21', 'fast 21-41']);
  expect(
    sharesOf(
      plan(
        NO_LAYERS,
        peers,
        sparse((layer) => layer >= 20),
      ),
    ),
  ).toEqual(['fast 1-21', 'slow 21-41']);
});

test('two peers meet at the cut that the fewest bytes cross', () => {
  const narrowed = withLayers(({ activations }, layer) =>
    layer === 16 ? { activations: activations.map((one) => ({ ...one, shape: [64] })) } : {},
  );
  const peer = advertOf(32 * GIB, 20e9, { ...storing([[0, 42]]), max_layers: 30 });
  const starts = plan(NO_LAYERS, { a: peer, b: peer }, narrowed).map(({ part }) => part.start);
  expect(starts).toEqual([0, 1, 18, 41]);
});

test('this host keeps memory for a spot check of the largest layer, if a route leaves it any', () => {
  const slow = { slow: advertOf(32 * GIB, 2e9) };
  const check = estimateBytes(MODEL.manifest, { start: 1, end: 2, context: 512, slots: 1 });
  const ownBytes = (placements) =>
    sum(placements.map(({ peer, part }) => (peer ? 0 : estimateBytes(MODEL.manifest, part))));
  expect(ownBytes(plan(SMALL, slow))).toBeGreaterThan(SMALL.free_bytes - check);
  const checking = { ...DEMAND, checksPeers: true };
  expect(ownBytes(plan(SMALL, slow, MODEL, checking))).toBeLessThan(SMALL.free_bytes - check);
  const tight = advertOf(ownBytes(plan(NO_LAYERS, slow)) + MIB, 20e9);
  expect(sharesOf(plan(tight, slow, MODEL, checking))).toEqual(['slow 1-41']);
});

test.each([
  ['equal', MODEL],
  ['unequal', HYBRID],
])('in random networks, %s layers are each placed once and no host is overfilled', (_, model) => {
  const random = seededRandom('overfill');
  for (let round = 0; round < 50; round++) {
    const peers: Peers = {};
    for (let index = 0; index < 20; index++) {
      const advert = randomAdvert(random, model);
      peers[index] = {
        ...advert,
        devices: advert.devices.slice(0, 1),
        loaded: [],
        max_layers: 3 + (index % 9),
      };
    }
    const placements = plan(SMALL, peers, model);
    expect(placements.map(({ part }) => part.start)).toEqual([
      0,
      ...placements.slice(0, -1).map(({ part }) => part.end),
    ]);
    expect(placements.at(-1)).toMatchObject({ peer: null, part: { end: LAYERS + 2 } });
    for (const [id, advert] of [...Object.entries(peers), [null, SMALL] as const]) {
      const parts = placements.filter(({ peer }) => peer === id).map(({ part }) => part);
      expect(sum(parts.map((part) => estimateBytes(model.manifest, part)))).toBeLessThanOrEqual(
        advert.free_bytes,
      );
      expect(sum(parts.map(({ start, end }) => end - start))).toBeLessThanOrEqual(
        advert.max_layers ?? Infinity,
      );
    }
  }
});

test('a route is found wherever a full search finds one, within a tenth of its time', () => {
  const random = seededRandom('search');
  const excesses = Array.from({ length: 25 }, () => excessOfSmallCase(random) ?? []).flat();
  expect(excesses.length).toBeGreaterThan(12);
  expect(Math.min(...excesses)).toBeGreaterThan(0.9999);
  expect(Math.max(...excesses)).toBeLessThan(1.1);
});

test("a peer with our kernels takes more of a quantised model's layers, at its speed with them", () => {
  const withKernels = (advert, speed: number) => {
    const rates = { decode_bytes_per_s: speed, prefill_bytes_per_s: 5 * speed };
    return { ...advert, devices: [{ ...advert.devices[0], with_kernels: rates }] };
  };
  const part = { start: 1, end: 41, context: LONG.context, slots: 4 };
  const plain = advertOf(estimateBytes(MODEL.manifest, part, true), 20e9);
  expect(() => plan(NO_LAYERS, { plain }, MODEL, LONG)).toThrow(/no place/);
  const ours = withKernels(plain, 20e9);
  expect(sharesOf(plan(NO_LAYERS, { ours }, MODEL, LONG))).toEqual(['ours 1-41']);
  const peers = {
    plain: advertOf(64 * GIB, 20e9),
    ours: withKernels(advertOf(64 * GIB, 10e9), 40e9),
  };
  expect(sharesOf(plan(NO_LAYERS, peers, MODEL, LONG))).toEqual(['ours 1-41']);
});
