// Loads the library that is built from native/.
import fs from 'node:fs';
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
  return (library ??= koffi.load(whole(path.join(folder, `${platform}-${arch}.${ending}`))));
}

/** Windows refuses a library that is cut short. Linux maps it, and ends the process with SIGBUS. */
function whole(file: string): string {
  if (process.platform !== 'linux') return file;
  const bytes = fs.readFileSync(file);
  // An ELF file ends with its table of sections, and its header says at byte 40 where that starts.
  if (bytes.length < 48 || bytes.readBigUInt64LE(40) > bytes.length)
    throw new Error(`${file} is cut short`);
  return file;
}

/** The fastest set that this PC runs. `STAGECOACH_INSTRUCTION_SET` names another, if the PC runs that too. */
export function instructionSet(): InstructionSet | undefined {
  const find = kernelLibrary()?.func('void *stagecoach_find_set(const char *name)');
  const sets = INSTRUCTION_SETS.filter((name) => find?.(name));
  return sets.find((name) => name === process.env.STAGECOACH_INSTRUCTION_SET) ?? sets[0];
}
