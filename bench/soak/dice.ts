import { createHash } from 'node:crypto';
import { at } from '../../src/shared/lists.ts';
import { seededRandom } from '../../src/shared/seeded.ts';

/** Choices that repeat for the same seed. */
export class Dice {
  private readonly random: () => number;

  constructor(seed: string) {
    // Unhashed, seeds that differ in one letter would give related numbers.
    this.random = seededRandom(createHash('sha256').update(seed).digest('hex'));
  }

  /** A whole number, with both ends included. */
  between(least: number, most: number): number {
    return least + Math.floor(this.random() * (most - least + 1));
  }

  chance(share: number): boolean {
    return this.random() < share;
  }

  pick<Item>(items: readonly Item[]): Item {
    return at(items, this.between(0, items.length - 1));
  }

  weighted<Item extends { readonly weight: number }>(items: readonly Item[]): Item {
    return this.pick(items.flatMap((item) => Array<Item>(item.weight).fill(item)));
  }

  text(mostLetters: number): string {
    const length = this.between(1, mostLetters);
    return String.fromCharCode(...Array.from({ length }, () => this.between(97, 122)));
  }
}
