const UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB'] as const;

export const KIB = 1024;
export const MIB = 1024 * KIB;
export const GIB = 1024 * MIB;

/**
 * Reads `8GiB`, `8 GB`, `512m`, `50%` (of `totalBytes`) or a count of bytes. `GB` is decimal;
 * `GiB` and a bare `g` are binary. Gives undefined for anything else.
 */
export function parseSize(text: string, totalBytes: number): number | undefined {
  // A comma before three digits may separate thousands or decimals, so it is not read at all.
  const match = /^(\d+(?:\.\d+|,\d{1,2})?)\s*(?:(%)|([kmgt])(i?b?)|b)?$/i.exec(text.trim());
  if (!match) return undefined;
  const [, digits = '', percent, prefix = '', suffix = ''] = match;
  const amount = Number(digits.replace(',', '.'));
  if (percent) return amount <= 100 ? Math.floor((totalBytes * amount) / 100) : undefined;
  const power = prefix === '' ? 0 : 'kmgt'.indexOf(prefix.toLowerCase()) + 1;
  return Math.floor(amount * (suffix.toLowerCase() === 'b' ? 1000 : 1024) ** power);
}

export function formatSize(bytes: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  const amount = bytes / 1024 ** power;
  return `${amount.toFixed(power === 0 || amount >= 100 ? 0 : 1)} ${UNITS[power] ?? ''}`;
}

/** A size for a refusal, where the exact count matters too. */
export function formatExactSize(bytes: number): string {
  return `${formatSize(bytes)} (${bytes} bytes)`;
}
