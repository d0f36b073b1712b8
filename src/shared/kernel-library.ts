// Loads the library that is built from native/.
import path from 'node:path';
import koffi from 'koffi';
import { INSTRUCTION_SETS, type InstructionSet } from './kernels.ts';

type Library = ReturnType<typeof koffi.load>;

const ENDINGS: Partial<Record<NodeJS.Platform, string>> = { linux: 'so', win32: 'dll' };

/** koffi unloads a library once nothing refers to it. */
let library: Library | undefined;

/** Undefined on a system that it is not built for, such as macOS. Throws if it is missing or damaged. */
export function kernelLibrary(): Library | undefined {
  const { platform, arch } = process;
  const ending = ENDINGS[platform];
  if (!ending || !['x64', 'arm64'].includes(arch)) return undefined;
  const folder = path.join(import.meta.dirname, '../../resources/kernels');
  return (library ??= koffi.load(path.join(folder, `${platform}-${arch}.${ending}`)));
}

/** The fastest set that this PC runs. `STAGECOACH_INSTRUCTION_SET` names another, if the PC runs that too. */
export function instructionSet(): InstructionSet | undefined {
  const find = kernelLibrary()?.func('void *stagecoach_find_set(const char *name)');
  const sets = INSTRUCTION_SETS.filter((name) => find?.(name));
  return sets.find((name) => name === process.env.STAGECOACH_INSTRUCTION_SET) ?? sets[0];
}
