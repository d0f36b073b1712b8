import koffi from 'koffi';
import type { NativeFunction } from '../../shared/native.ts';
import { inSystem32 } from '../../shared/windows.ts';

/** koffi unloads a library once nothing refers to it. */
const loaded = new Map<string, ReturnType<typeof koffi.load>>();

/** The result binds a function by its C prototype, and throws if the library lacks it. */
export function openLibrary(file: string): (prototype: string) => NativeFunction {
  const library = loaded.get(file) ?? koffi.load(file);
  loaded.set(file, library);
  return (prototype) => library.func(prototype);
}

/** Null on other systems. */
export function systemFile(...parts: string[]): string | null {
  return process.platform === 'win32' ? inSystem32(...parts) : null;
}

/** Null if the library or one of its functions is missing, as on an older Windows or under Wine. */
export function bindIfPresent<Name extends string>(
  file: string | null,
  prototypes: Record<Name, string>,
): Record<Name, NativeFunction> | null {
  if (file === null) return null;
  try {
    const bind = openLibrary(file);
    const bound = Object.entries<string>(prototypes).map(([name, text]) => [name, bind(text)]);
    return Object.fromEntries(bound) as Record<Name, NativeFunction>;
  } catch {
    return null;
  }
}

/** Whether an HRESULT is a failure. */
export function failed(result: unknown): boolean {
  return (result as number) < 0;
}
