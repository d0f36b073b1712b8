import type { Quantization } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';

const MAX_NAME_LENGTH = 200;
/** Leaves space for what `freeName` appends. */
const MAX_STEM_LENGTH = 180;

interface Named {
  readonly name: string;
  readonly id: string;
}

/** Throws unless a name that the owner gave can be a model's. */
export function checkName(name: string): void {
  if (name.trim() !== '' && name.length <= MAX_NAME_LENGTH && !/\p{Cc}/u.test(name)) return;
  throw new StagecoachError(
    'invalid_request',
    `${JSON.stringify(name.slice(0, 300))} can't be a model's name.`,
    `Give it 1 to ${MAX_NAME_LENGTH} characters, without control characters.`,
    'name',
  );
}

/** The name that a source suggests, or else one like it that no other model has. */
export function freeName(
  model: Named,
  inUse: readonly Named[],
  quantize: Quantization | undefined,
): string {
  const others = inUse.filter(({ id }) => id !== model.id);
  // Commands accept an id wherever they accept a name, so a name must not equal another model's id.
  const taken = new Set(others.flatMap(({ name, id }) => [name, id]));
  const stem =
    model.name
      .replace(/\p{Cc}/gu, ' ')
      .slice(0, MAX_STEM_LENGTH)
      .trim() || 'model';
  const variant = quantize && `${stem}-${quantize === 'none' ? 'float32' : quantize}`;
  let name = taken.has(stem) ? (variant ?? stem) : stem;
  for (let count = 2; taken.has(name); count++) name = `${variant ?? stem}-${count}`;
  return name;
}
