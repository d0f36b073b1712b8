import { Format, NtExecutable } from 'pe-library';

const EXPORTS = Format.ImageDirectoryEntry.Export;
/** The export directory is followed by a table each of addresses, names and ordinals, and then by the texts. */
const [ADDRESSES, NAMES, ORDINALS, TEXTS] = [40, 44, 48, 52];

/** An x64 DLL without code, whose one function is another DLL's, given as "LIBRARY.FUNCTION". */
export function forwardingDll(name: string, target: string) {
  const dll = NtExecutable.createEmpty(false, true);
  const data = Buffer.concat([Buffer.alloc(TEXTS), Buffer.from(`${name}\0${target}\0`)]);
  const section = () => ({
    data: new Uint8Array(data).buffer,
    info: {
      name: '.edata',
      virtualSize: data.length,
      virtualAddress: 0,
      sizeOfRawData: data.length,
      pointerToRawData: 0,
      pointerToRelocations: 0,
      pointerToLineNumbers: 0,
      numberOfRelocations: 0,
      numberOfLineNumbers: 0,
      // Initialised data that can be read.
      characteristics: 0x4000_0040,
    },
  });
  // The first placing tells the section's address, which its content needs.
  dll.setSectionByEntry(EXPORTS, section());
  const base = dll.getSectionByEntry(EXPORTS)!.info.virtualAddress;
  const [firstOrdinal, functions, names] = [1, 1, 1];
  [
    ...[base + TEXTS, firstOrdinal, functions, names],
    ...[base + ADDRESSES, base + NAMES, base + ORDINALS],
    ...[base + TEXTS + name.length + 1, base + TEXTS],
  ].forEach((word, index) => data.writeUInt32LE(word, 12 + 4 * index));
  dll.setSectionByEntry(EXPORTS, section());
  return Buffer.from(dll.generate());
}
