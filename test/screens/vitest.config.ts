import { defineConfig } from 'vitest/config';

// The scenes use the tests' helpers, which need vitest. They are no part of CI.
export default defineConfig({
  test: {
    include: ['test/screens/scenes.ts'],
    env: { ORT_DISABLE_TELEMETRY: '1' },
    testTimeout: 1_200_000,
  },
});
