/** Makes an input of so many times the usual size, in a folder of its own, and returns what parses it. */
export type Case = (scale: number, folder: string) => Parse | Promise<Parse>;
export type Parse = () => unknown;

export function listOf<Item>(length: number, item: (index: number) => Item): Item[] {
  return Array.from({ length }, (_, index) => item(index));
}
