import type { TestContext } from 'vitest';

/** What `get` gives. If it throws, the test is skipped, except in CI, which must have it all. */
export async function orSkip<Value>(context: TestContext, get: () => Value | Promise<Value>) {
  try {
    return await get();
  } catch (error) {
    if (process.env.CI === 'true') throw error;
    return context.skip(String(error));
  }
}
