import { defineConfig } from 'vitest/config';

// Tests start real workers, so they take longer than vitest expects, and more so on a busy machine.
const shared = {
  env: { ORT_DISABLE_TELEMETRY: '1' },
  pool: 'forks',
  // Less than a lease lasts, so that its expiry can't stand in for a release.
  expect: { poll: { timeout: 20_000 } },
};

export default defineConfig({
  test: {
    maxWorkers: 2,
    projects: [
      {
        test: {
          ...shared,
          name: 'base',
          include: ['test/*.test.ts'],
          testTimeout: 120_000,
          hookTimeout: 120_000,
        },
      },
      {
        test: {
          ...shared,
          name: 'full',
          tags: [{ name: 'smoke', description: 'The few that CI runs' }],
          include: ['test/full/*.test.ts'],
          testTimeout: 600_000,
          hookTimeout: 600_000,
        },
      },
    ],
  },
});
