declare module 'fs-native-extensions' {
  /** Takes an exclusive lock on a file that is open for writing, or on some of its bytes, if nobody else has one. */
  export function tryLock(descriptor: number, offset?: number, length?: number): boolean;
}
