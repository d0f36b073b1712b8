import { z } from 'zod';

/** The instruction sets that our CPU kernels are built for. On each architecture, the fastest comes first. */
export const INSTRUCTION_SETS = [
  'avx512-vnni',
  'avx-vnni',
  'avx2',
  'neon-i8mm',
  'neon-dot',
] as const;
export const instructionSetSchema = z.enum(INSTRUCTION_SETS);
export type InstructionSet = z.infer<typeof instructionSetSchema>;
