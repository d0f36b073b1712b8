// Prints the table of reservations in docs/devices.md: npx tsx scripts/device-table.ts
import { GIB } from '../src/shared/sizes.ts';
import { ACCELERATORS, ledgerOn, qwen3, QWEN3_SIZES } from './device-table/figures.ts';

const inGib = (bytes: number): string => (bytes / GIB).toFixed(1);
const printRow = (cells: readonly string[]): void => console.log(`| ${cells.join(' | ')} |`);

const heading = ['Model', 'Context', 'CPU', ...Object.keys(ACCELERATORS)];
printRow(heading);
printRow(heading.map(() => '---'));
for (const size of Object.keys(QWEN3_SIZES) as (keyof typeof QWEN3_SIZES)[]) {
  const manifest = qwen3(size);
  for (const context of [4096, 8192]) {
    const onCpu = ledgerOn(manifest, { ep: 'cpu', type: 'cpu' }, context);
    printRow([
      `Qwen3-${size}`,
      context.toLocaleString('en'),
      inGib(onCpu.loadingBytes),
      ...Object.values(ACCELERATORS).map((device) => {
        const { loadingBytes, loadedBytes } = ledgerOn(manifest, device, context);
        return `${inGib(loadingBytes)} (${inGib(loadedBytes)})`;
      }),
    ]);
  }
}
