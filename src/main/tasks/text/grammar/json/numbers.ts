import { wholeMatchOf } from '../regex.ts';
import { addEach, either, literal, NOTHING, share, Term } from '../terms.ts';

/** Numbers are counted in units of 10 ** -PLACES, in which every double's shortest decimal is whole. */
const PLACES = 340;
export const ONE = 10n ** BigInt(PLACES);
const LARGEST_EXPONENT = 99;
/** If a schema's divisors rule out this many multiples in a row, we take it that they rule out all. */
const MOST_TRIES = 1000;
const SYNTAX = /^(-?)(?:(0|[1-9]\d*)(?:\.(\d*))?)?$/;

/** The multiples of `step` between two inclusive bounds that are multiples of none of `avoided`. */
export interface Numbers {
  readonly least?: bigint;
  readonly most?: bigint;
  readonly step: bigint;
  readonly avoided: readonly bigint[];
}

export const ALL_NUMBERS: Numbers = { step: 1n, avoided: [] };

/** A number as its author wrote it: 0.1 is a tenth, and not the double that is nearest to that. */
export function unitsOf(value: number): bigint {
  const [mantissa = '', exponent] = value.toExponential().split('e');
  const [whole = '', fraction = ''] = mantissa.split('.');
  return BigInt(whole + fraction) * 10n ** BigInt(PLACES + Number(exponent) - fraction.length);
}

/**
 * The nearest double above or below. It takes the place of an exclusive bound, since a client reads
 * 0.99999999999999999999 as 1.
 */
export function nextDouble(value: number, direction: 1 | -1): number {
  if (value === 0) return direction * Number.MIN_VALUE;
  const double = Float64Array.of(value);
  const bits = new BigInt64Array(double.buffer);
  bits[0] = (bits[0] ?? 0n) + BigInt(direction * Math.sign(value));
  return double[0] ?? value;
}

export function commonMultiple(a: bigint, b: bigint): bigint {
  let [divisor, rest] = [a, b];
  while (rest !== 0n) [divisor, rest] = [rest, divisor % rest];
  return (a / divisor) * b;
}

/** Narrows a set of numbers by two more bounds. */
export function within(numbers: Numbers, least?: bigint, most?: bigint): Numbers {
  const { least: low, most: high } = numbers;
  return {
    ...numbers,
    least: low === undefined || (least !== undefined && least > low) ? least : low,
    most: high === undefined || (most !== undefined && most < high) ? most : high,
  };
}

export function hasNumber({ least, most, step, avoided }: Numbers): boolean {
  if (avoided.some((divisor) => step % divisor === 0n)) return false;
  if (least === undefined || most === undefined) return true;
  let value = least + ((step - (least % step)) % step);
  for (let tries = 0; value <= most && tries < MOST_TRIES; tries++, value += step)
    if (avoided.every((divisor) => value % divisor !== 0n)) return true;
  return false;
}

/** These numbers as JSON. */
export function numberTermOf(numbers: Numbers): Term {
  const { least, most, step, avoided } = numbers;
  if (least !== undefined && least === most) return literal(decimalOf(least));
  if (least === undefined && most === undefined && avoided.length === 0) {
    if (step === ONE) return wholeMatchOf('0|-?[1-9][0-9]*');
    if (step === 1n) return wholeMatchOf('-?(0|[1-9][0-9]*)([.][0-9]+)?([eE][+-]?[0-9]{1,2})?');
  }
  return share(`number ${least} ${most} ${step} ${avoided.join()}`, () => {
    const places = decimalOf(step).split('.')[1]?.length ?? 0;
    return new Numeral(numbers, places, '');
  });
}

function decimalOf(units: bigint): string {
  const size = units < 0n ? -units : units;
  const fraction = (size % ONE).toString().padStart(PLACES, '0');
  return `${units < 0n ? '-' : ''}${size / ONE}${`.${fraction}`.replace(/\.?0*$/, '')}`;
}

/** A number of which `text` has been written. A digit is allowed if some number goes on that way. */
class Numeral extends Term {
  constructor(
    private readonly numbers: Numbers,
    /** How many decimal places a multiple of the step can need. */
    private readonly places: number,
    private readonly text: string,
  ) {
    super(isOneOf(numbers, text, 0), 0);
    this.live = true;
  }

  addSets(sets: Set<Term>): void {
    addEach(sets, '-.0123456789eE');
  }

  protected derive(character: number): Term {
    const sign = String.fromCodePoint(character);
    if (sign === 'e' || sign === 'E') return this.exponents();
    const text = this.text + sign;
    return this.mayStart(text) ? new Numeral(this.numbers, this.places, text) : NOTHING;
  }

  private mayStart(text: string): boolean {
    const [isNumeral, minus, whole, fraction] = SYNTAX.exec(text) ?? [];
    if (!isNumeral) return false;
    // From here on, numbers are sizes without a sign. There is no negative zero.
    const { least, most } = this.numbers;
    const mirrored = { ...this.numbers, least: most && -most, most: least && -least };
    const sizes = minus ? within(mirrored, 1n) : this.numbers;
    if (whole === undefined) return hasNumber(sizes);
    const hasFrom = (start: bigint, width: bigint): boolean =>
      hasNumber(within(sizes, start, start + width - 1n));
    if (fraction !== undefined) {
      if (Math.max(1, fraction.length) > this.places) return false;
      const width = 10n ** BigInt(PLACES - fraction.length);
      return hasFrom(BigInt(whole + fraction) * width, width);
    }
    if (whole === '0') return hasFrom(0n, ONE);
    if (sizes.most === undefined) return true;
    for (let width = ONE; BigInt(whole) * width <= sizes.most; width *= 10n)
      if (hasFrom(BigInt(whole) * width, width)) return true;
    return false;
  }

  /** The exponents that may follow. Digits that only an exponent could save, as in 150e-1, never get here. */
  private exponents(): Term {
    if (this.places === 0) return NOTHING;
    const spellings: string[] = [];
    for (let power = -LARGEST_EXPONENT; power <= LARGEST_EXPONENT; power++) {
      if (!isOneOf(this.numbers, this.text, power)) continue;
      const digits = String(Math.abs(power));
      for (const sign of power < 0 ? ['-'] : ['', '+'])
        spellings.push(sign + digits, sign + digits.padStart(2, '0'));
    }
    return either(spellings.map(literal));
  }
}

function isOneOf(numbers: Numbers, text: string, exponent: number): boolean {
  const [, minus = '', whole, fraction] = SYNTAX.exec(text) ?? [];
  const shift = PLACES + exponent - (fraction?.length ?? 0);
  if (whole === undefined || fraction === '' || shift < 0) return false;
  const value = BigInt(minus + whole + (fraction ?? '')) * 10n ** BigInt(shift);
  return !(minus && value === 0n) && hasNumber(within(numbers, value, value));
}
