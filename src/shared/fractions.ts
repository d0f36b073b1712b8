/** To three digits. Rounded down, 100% means all, and a missed limit never reads as met. */
export function formatFraction(fraction: number, rounding: 'floor' | 'ceil' = 'floor'): string {
  const options = {
    style: 'percent',
    maximumSignificantDigits: 3,
    roundingMode: rounding,
  } as const;
  return new Intl.NumberFormat('en', options).format(fraction);
}
