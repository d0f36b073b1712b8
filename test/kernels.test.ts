// The committed library against the plain twins. test/full/kernels.test.ts has the other processors.
import { expect, test } from 'vitest';
import { zig } from '../scripts/kernels/tools.ts';
import { instructionSet } from '../src/shared/kernel-library.ts';
import { orSkip } from './support/available.ts';
import { buildChecks, runChecks, THIS_PC } from './support/kernel-checks.ts';

test.skipIf(!instructionSet())(
  "every set of this PC gives the twins' results, and the same bits in any batch on any threads",
  async (context) => {
    await orSkip(context, zig);
    const { sets } = await runChecks(await buildChecks(THIS_PC));
    expect(sets).toContain(instructionSet());
  },
);
