/** A C function, as koffi binds it. */
export interface NativeFunction {
  (...parameters: unknown[]): unknown;
  async: (...parameters: unknown[]) => void;
}

/** Calls on another thread, so that a call that takes long or hangs doesn't stall the process. */
export function callAsync(native: NativeFunction, ...parameters: unknown[]): Promise<unknown> {
  return new Promise((resolve, reject) => {
    native.async(...parameters, (error: Error | null, result: unknown) => {
      if (error) reject(error);
      else resolve(result);
    });
  });
}
