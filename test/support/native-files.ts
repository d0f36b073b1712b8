// Reads which machine a native file is for, and what a Windows one imports and exports.
import fs from 'node:fs';
import path from 'node:path';

const PE_MACHINES: Record<number, string> = { 0x8664: 'x64', 0xaa64: 'arm64', 0x14c: 'ia32' };
const ELF_MACHINES: Record<number, string> = { 62: 'x64', 183: 'arm64' };
const MACH_O = ['cffaedfe', 'cefaedfe', 'cafebabe'];
const DIRECTORIES = { exports: 0, imports: 1, delayedImports: 13 };

/** Such as "win32-x64". It goes by the content, whatever the file is called. */
function machineOf(file: string) {
  const start = Buffer.alloc(1024);
  const descriptor = fs.openSync(file, 'r');
  fs.readSync(descriptor, start);
  fs.closeSync(descriptor);
  if (start.toString('latin1', 0, 2) === 'MZ') {
    return `win32-${PE_MACHINES[start.readUInt16LE(start.readUInt32LE(60) + 4)]}`;
  }
  if (start.toString('latin1', 0, 4) === '\x7fELF') {
    return `linux-${ELF_MACHINES[start.readUInt16LE(18)]}`;
  }
  return MACH_O.includes(start.toString('hex', 0, 4)) ? 'darwin' : undefined;
}

/** Every native file under a folder. */
export function nativeFiles(root: string) {
  return fs
    .readdirSync(root, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => path.join(entry.parentPath, entry.name))
    .map((file) => ({ file, machine: machineOf(file) }))
    .filter(({ machine }) => machine !== undefined);
}

/** Of a 64-bit PE file. Addresses in it are relative to the loaded image. */
export function linksOf(file: string) {
  const bytes = fs.readFileSync(file);
  const header = bytes.readUInt32LE(60);
  const sectionTable = header + 24 + bytes.readUInt16LE(header + 20);
  const sections = Array.from({ length: bytes.readUInt16LE(header + 6) }, (_, index) => ({
    address: bytes.readUInt32LE(sectionTable + 40 * index + 12),
    offset: bytes.readUInt32LE(sectionTable + 40 * index + 20),
  }));
  const offsetOf = (address: number) => {
    const section = sections.findLast((candidate) => candidate.address <= address)!;
    return section.offset + address - section.address;
  };
  const word = (address: number) => bytes.readUInt32LE(offsetOf(address));
  const text = (address: number) =>
    bytes.toString('latin1', offsetOf(address), bytes.indexOf(0, offsetOf(address)));
  const directory = (index: number) => bytes.readUInt32LE(header + 136 + 8 * index);

  function functionsAt(table: number) {
    const names = [];
    for (let at = table; word(at) !== 0; at += 8) {
      const isByNumber = word(at + 4) !== 0;
      if (!isByNumber) names.push(text(word(at) + 2));
    }
    return names;
  }

  function importsIn(index: number, entryBytes: number, nameAt: number, tableAt: number) {
    const found = [];
    for (let at = directory(index); at !== 0 && word(at + nameAt) !== 0; at += entryBytes) {
      found.push({
        library: text(word(at + nameAt)).toLowerCase(),
        functions: functionsAt(word(at + tableAt)),
        isDelayed: index === DIRECTORIES.delayedImports,
      });
    }
    return found;
  }

  const table = directory(DIRECTORIES.exports);
  return {
    imports: [
      ...importsIn(DIRECTORIES.imports, 20, 12, 0),
      ...importsIn(DIRECTORIES.delayedImports, 32, 4, 16),
    ],
    exports: Array.from({ length: table && word(table + 24) }, (_, index) =>
      text(word(word(table + 32) + 4 * index)),
    ),
  };
}
