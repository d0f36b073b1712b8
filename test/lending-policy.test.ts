import { describe, expect, test, vi } from 'vitest';
import {
  isShortOfMemory,
  lendingVerdict,
  spareBytes,
  type Situation,
} from '../src/main/machine/lending-policy.ts';
import { Lookout } from '../src/main/machine/lookout.ts';
import { nextScheduled, scheduleSchema } from '../src/shared/schedule.ts';
import { DEFAULT_SETTINGS, type Settings } from '../src/shared/settings.ts';
import { GIB } from '../src/shared/sizes.ts';
import { fakePc } from './support/pc.ts';

/** A local time in the week that starts on Monday, 1 January 2024. */
function at(text: string) {
  const [day, time] = text.split(' ');
  const date = 1 + ['mon', 'tue', 'wed', 'thu', 'fri', 'sat', 'sun', 'next'].indexOf(day);
  return new Date(`2024-01-0${date}T${time}`);
}

describe('the policy', () => {
  const away: Situation = {
    now: at('mon 20:00'),
    isInNetwork: true,
    pausedUntil: undefined,
    idleSeconds: 180,
    isOnBattery: false,
    isBusy: false,
    isShortOfMemory: false,
    isNearSleep: false,
    isMetered: false,
  };
  const always = { contribute: 'always' };
  const nights = { contribute: 'schedule', schedule: ['mon-fri 18:00-08:00'] };
  const working = { idleSeconds: 0, isOnBattery: true, isBusy: true };

  test.each([
    [{}, {}, 'lends', /is idle/],
    [{}, { idleSeconds: 179 }, 'waits', /after 3 minutes without input/],
    [{ idle_minutes: 1 }, { idleSeconds: 59 }, 'waits', /after a minute/],
    [{}, { isBusy: true }, 'waits', /25% of the CPU/],
    [{}, { isShortOfMemory: true }, 'waits', /short of memory/],
    [{}, { isOnBattery: true }, 'off', /battery/],
    [{}, { idleSeconds: undefined }, 'off', /can't see the keyboard.*"always"/],
    [{}, { isInNetwork: false }, 'off', /no network/],
    [{}, { isMetered: true }, 'lends', /only what it has stored/],
    [{ contribute: 'never' }, {}, 'off', /switched off/],
    [always, working, 'lends', /low priority/],
    [always, { isShortOfMemory: true }, 'waits', /short of memory/],
    [always, { isNearSleep: true }, 'off', /sleep/],
    [always, { pausedUntil: at('mon 21:05') }, 'off', /paused until 21:05\./],
    [always, { pausedUntil: at('wed 09:00') }, 'off', /paused until Wednesday 09:00\./],
    [nights, {}, 'lends', /within the lending hours/],
    [nights, { idleSeconds: 0 }, 'waits', /in use/],
    [nights, { idleSeconds: undefined }, 'lends', /also lends while you work/],
    [nights, { isOnBattery: true }, 'off', /battery/],
    [nights, { now: at('sat 08:00') }, 'off', /until Monday 18:00/],
    [{ contribute: 'schedule' }, {}, 'off', /no hours are set/],
  ])('with %j and %j: %s', (cases, change, outcome, reason) => {
    const settings = { ...DEFAULT_SETTINGS, ...cases } as Settings;
    expect(lendingVerdict(settings, { ...away, ...change })).toEqual({
      lends: outcome === 'lends',
      isAvailable: outcome !== 'off',
      reason: expect.stringMatching(reason),
    });
  });

  test('keeps a tenth of the memory back, and a loan that takes all the rest does not end itself', () => {
    const memory = { totalBytes: 10 * GIB, availableBytes: 4 * GIB };
    expect(spareBytes(memory, 0)).toBe(3 * GIB);
    expect(spareBytes(memory, GIB)).toBe(2 * GIB);
    expect(spareBytes(memory, 5 * GIB)).toBe(0);
    expect(isShortOfMemory({ ...memory, availableBytes: 0.9 * GIB })).toBe(false);
    expect(isShortOfMemory({ ...memory, availableBytes: 0.4 * GIB })).toBe(true);
  });
});

describe('a schedule', () => {
  test.each([
    ['mon-fri 18:00-08:00', 'mon 07:00', 'mon 18:00'],
    ['mon-fri 18:00-08:00', 'mon 18:00', 'mon 18:00'],
    ['mon-fri 18:00-08:00', 'sat 07:59', 'sat 07:59'],
    ['mon-fri 18:00-08:00', 'sat 08:00', 'next 18:00'],
    ['sun 22:00-06:00', 'mon 05:00', 'mon 05:00'],
    ['fri-mon 09:00-17:00', 'mon 16:00', 'mon 16:00'],
    ['fri-mon 09:00-17:00', 'tue 10:00', 'fri 09:00'],
    ['sat-sun 00:00-24:00', 'sun 23:59', 'sun 23:59'],
    ['wed 08:00-08:00', 'thu 07:59', 'thu 07:59'],
    ['sun 24:00-01:00', 'mon 00:30', 'mon 00:30'],
    ['thu 09:00-10:00,tue 09:00-10:00', 'mon 09:30', 'tue 09:00'],
  ])('"%s" at %s is next on at %s', (spans, now, next) => {
    expect(nextScheduled(scheduleSchema.parse(spans.split(',')), at(now))).toEqual(at(next));
  });

  test('follows the clock on the wall over a change to summer time', () => {
    vi.stubEnv('TZ', 'Europe/Berlin');
    const next = nextScheduled(['mon 18:00-20:00'], new Date('2024-03-30T12:00+01:00'));
    vi.unstubAllEnvs();
    expect(next).toEqual(new Date('2024-04-01T18:00+02:00'));
  });
});

describe('the lookout', () => {
  function watching(sensors = {}) {
    vi.useFakeTimers();
    const pc = fakePc();
    const lines: string[] = [];
    const lookout = new Lookout({
      sensors: { ...pc.sensors, ...sensors },
      cpuLimitPercent: () => 25,
      hasLoans: () => true,
      onLook: () => {},
      log: (line) => lines.push(line),
    });
    lookout.start();
    /** The conditions after each second in which other programs use so much of the CPU. */
    const live = async (seconds: number, percent = 0) => {
      const seen = [];
      while (seen.length < seconds) {
        pc.othersCpuSeconds += percent / 100;
        await vi.advanceTimersByTimeAsync(1000);
        seen.push(lookout.conditions());
      }
      return seen;
    };
    return { pc, lookout, lines, live };
  }
  test.afterEach(() => void vi.useRealTimers());

  test('lets spikes of CPU use pass, but not a lasting load, and is slow to trust a lull', async () => {
    const { live } = watching();
    const busy = async (seconds: number, percent: number) =>
      (await live(seconds, percent)).map(({ isBusy }) => isBusy);
    await live(20);
    for (let spike = 0; spike < 5; spike++)
      expect([...(await busy(6, 100)), ...(await busy(25, 20))]).not.toContain(true);
    expect((await busy(20, 30)).at(-1)).toBe(true);
    expect([...(await busy(10, 0)), ...(await busy(10, 30))]).not.toContain(false);
    expect((await busy(25, 20)).at(-1)).toBe(false);
  });

  test('remembers a shortage of memory for a minute', async () => {
    const { pc, live } = watching();
    pc.availableBytes = 0;
    await live(1);
    pc.availableBytes = 8 * GIB;
    expect((await live(61)).findIndex(({ isShortOfMemory }) => !isShortOfMemory)).toBe(59);
  });

  test('takes a jump of the clock for a sleep, before the next tick, but not a clock set back', async () => {
    const { pc, lookout, live } = watching();
    pc.clockAheadMs = 3_600_000;
    expect(lookout.conditions().isNearSleep).toBe(true);
    expect((await live(31)).at(-1)!.isNearSleep).toBe(false);
    pc.clockAheadMs = 0;
    pc.isOnBattery = true;
    expect(await live(1)).toMatchObject([{ isNearSleep: false, isOnBattery: true }]);
  });

  test('does not believe an input sensor that hangs or fails, and logs a failure once', async () => {
    let read: () => unknown = () => 600;
    const { live, lines } = watching({ idleSeconds: () => read() });
    expect(await live(1)).toMatchObject([{ idleSeconds: 600 }]);
    read = () => Promise.reject(new Error('no display'));
    expect(await live(1)).toMatchObject([{ idleSeconds: undefined }]);
    expect(lines).toEqual([expect.stringMatching(/no display/)]);
    read = () => 600;
    await live(1);
    read = () => new Promise(() => {});
    expect((await live(3)).at(-1)!.idleSeconds).toBeUndefined();
  });
});
