// Pins are stored under these names, so the host and the UI must agree on them.

export const WHOLE_GRAPH = 'graph';

/** A part of a language model. `layers` is half-open. */
export function describeLanguagePart(part: {
  readonly hasEmbedding: boolean;
  readonly layers: readonly [number, number] | null;
  readonly hasHead: boolean;
}): string {
  const { hasEmbedding, layers, hasHead } = part;
  const pieces = [
    hasEmbedding && 'embedding',
    layers && `layers ${layers[0]}–${layers[1] - 1}`,
    hasHead && 'head',
  ];
  return pieces.filter(Boolean).join(', ');
}
