import fc from 'fast-check';
import { expect, test } from 'vitest';
import type { Charge } from '../src/main/machine/charge.ts';
import { Ledger, type Reservation } from '../src/main/machine/ledger.ts';
import { limitsOf } from '../src/main/machine/limits.ts';
import { deviceOf } from '../src/shared/devices.ts';
import { PROVIDERS } from '../src/shared/protocol/providers.ts';
import { DEFAULT_SETTINGS, MEMORY_SETTINGS } from '../src/shared/settings.ts';

const CARD = {
  ...deviceOf(PROVIDERS[1]),
  name: 'Card',
  adapter_id: '7',
  own_memory_bytes: 300,
  shared_memory: false,
};

const amount = fc.nat(30);
const charge: fc.Arbitrary<Charge> = fc
  .tuple(
    fc.constantFrom('cpu', 'gpu', 'npu', 'card'),
    fc.record({
      weights_bytes: amount,
      cache_bytes: amount,
      runtime_bytes: amount,
      compile_bytes: amount,
      transport_bytes: amount,
    }),
  )
  .map(([place, items]) =>
    place === 'card'
      ? { device: 'gpu', pool: 'pool 7', items }
      : { device: place, pool: null, items },
  );

const action = fc.oneof(
  fc.record({
    reserve: fc.array(fc.array(charge, { minLength: 1, maxLength: 2 }), { maxLength: 3 }),
  }),
  fc.record({ change: fc.nat(), to: charge }),
  fc.record({ release: fc.nat() }),
  fc.record({ crash: fc.nat() }),
  fc.record({ limit: fc.constantFrom(...MEMORY_SETTINGS), bytes: fc.nat(600) }),
);

/** The totals of each account, worked out apart from the ledger. */
function totals(charges: Charge[]) {
  const sums = { machine: 0, cpu: 0, gpu: 0, npu: 0, 'pool 7': 0 };
  for (const { device, pool, items } of charges) {
    const held = items.weights_bytes + items.cache_bytes;
    const rest = items.runtime_bytes + items.compile_bytes + items.transport_bytes;
    sums.machine += pool ? rest : held + rest;
    if (pool) sums['pool 7'] += held;
    else sums[device] += held + rest;
  }
  return sums;
}

test('no order of reserve, change, release, crash and limit overcommits a pool or leaks a byte', () => {
  const seen = new Set<string>();
  fc.assert(
    fc.property(fc.array(action, { maxLength: 60, size: 'max' }), (actions) => {
      const settings = { ...DEFAULT_SETTINGS, memory: '500' };
      const ledger = new Ledger(() => limitsOf(settings, 1000, [CARD]));
      const ever: Reservation[] = [];
      const held = new Map<Reservation, Charge>();
      const release = (reservation: Reservation) => {
        ledger.release(reservation);
        held.delete(reservation);
      };
      const overdrawn = (charges: Charge[]) =>
        Object.entries(totals(charges)).filter(
          ([account, bytes]) => bytes > ledger.limits().get(account)!.capacityBytes,
        );

      for (const step of actions) {
        const before = totals([...held.values()]);
        const pick = (index: number) => ever[index % ever.length];
        if ('reserve' in step) {
          const claims = step.reserve.map((options) => ({
            owner: 'it',
            model: 'it',
            lent: false,
            options,
          }));
          if (ledger.shortfall(claims)) {
            seen.add('refused');
            expect(
              overdrawn([...held.values(), ...step.reserve.map(([best]) => best)]),
            ).not.toEqual([]);
            expect(() => ledger.reserve('it', claims)).toThrow(/bytes\) is free/);
          } else {
            for (const [index, reservation] of ledger.reserve('it', claims).entries()) {
              seen.add(`option ${step.reserve[index].indexOf(reservation.charge)}`);
              ever.push(reservation);
              held.set(reservation, reservation.charge);
            }
          }
        } else if ('change' in step && held.has(pick(step.change))) {
          if (!ledger.change(pick(step.change), step.to)) held.set(pick(step.change), step.to);
        } else if ('release' in step && ever.length > 0) {
          // Sometimes for the second time, and sometimes after a crash.
          release(pick(step.release));
        } else if ('crash' in step && ever.length > 0) {
          pick(step.crash).isQuarantined = true;
        } else if ('limit' in step) {
          settings[step.limit] = String(step.bytes);
          const holders = [...held.keys()].filter(({ isQuarantined }) => !isQuarantined);
          for (const { reservations } of ledger.mustGo(
            holders.map((one) => ({ reservations: [one] })),
          )) {
            seen.add('drained');
            release(reservations[0]);
          }
          // Only what can't be ended may keep an account above its limit.
          const active = totals(
            [...held].flatMap(([{ isQuarantined }, kept]) => (isQuarantined ? [] : kept)),
          );
          for (const [account] of overdrawn([...held.values()])) expect(active[account]).toBe(0);
        }
        for (const [account, bytes] of overdrawn([...held.values()]))
          expect(bytes).toBeLessThanOrEqual(before[account]);
        for (const [account, bytes] of Object.entries(totals([...held.values()])))
          expect(ledger.bytesUnder(account)).toBe(bytes);
      }
      ever.forEach(release);
      expect([ledger.reservations, ledger.reservedBytes]).toEqual([[], 0]);
    }),
    { seed: 1, numRuns: 200 },
  );
  expect(seen).toEqual(new Set(['refused', 'option 0', 'option 1', 'drained']));
});

test("a discrete GPU's limit is a share of its own memory, and an iGPU's of the machine's", () => {
  const limits = limitsOf({ ...DEFAULT_SETTINGS, gpu_memory: '10%' }, 1000, [CARD]);
  expect([limits.get('pool 7')!.capacityBytes, limits.get('gpu')!.capacityBytes]).toEqual([
    30, 100,
  ]);
});
