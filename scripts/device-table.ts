// Prints the table of reservations in docs/devices.md: npx tsx scripts/device-table.ts
import { outline } from '../bench/made-up-hosts.ts';
import { GIB } from '../src/shared/sizes.ts';
import { ACCELERATORS, ledgerOn } from './device-table/figures.ts';

const inGib = (bytes: number): string => (bytes / GIB).toFixed(1);
const printRow = (cells: readonly string[]): void => console.log(`| ${cells.join(' | ')} |`);

const heading = ['Model', 'Context', 'CPU', ...Object.keys(ACCELERATORS)];
printRow(heading);
printRow(heading.map(() => '---'));
for (const name of ['Qwen3-0.6B', 'Qwen3-1.7B', 'Qwen3-4B'] as const) {
  const { manifest } = outline(name);
  for (const context of [4096, 8192]) {
    const onCpu = ledgerOn(manifest, { ep: 'cpu', type: 'cpu' }, context);
    printRow([
      name,
      context.toLocaleString('en'),
      inGib(onCpu.loadingBytes),
      ...Object.values(ACCELERATORS).map((device) => {
        const { loadingBytes, loadedBytes } = ledgerOn(manifest, device, context);
        return `${inGib(loadingBytes)} (${inGib(loadedBytes)})`;
      }),
    ]);
  }
}
