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

export function isInstructionSet(name: unknown): boolean {
  return INSTRUCTION_SETS.some((set) => set === name);
}

/** The domain of our operators, and the start of the names of the tensors that come with them. */
export const KERNEL_DOMAIN = 'stagecoach';
export const KERNEL_PREFIX = 'stagecoach.kernels/';

/** The input of a packed run that lists the tokens whose logits are wanted. */
export const LOGIT_ROWS = `${KERNEL_PREFIX}logit_rows`;

/** The input that gives each sequence's number of tokens, and the copies of recurrent state that it reads and writes. */
export const TRANSITIONS = `${KERNEL_PREFIX}transitions`;

/** The layers with the same window share a page table. */
export function pageTableName(window: number | undefined): string {
  return `${KERNEL_PREFIX}pages.${window ?? 'all'}`;
}

/** The page table of cross-attention. */
export const STATIC_TABLE = `${KERNEL_PREFIX}pages.static`;
