declare module 'fs-native-extensions' {
  /** Takes an exclusive lock on a file that is open for writing, if nobody else has one. */
  export function tryLock(descriptor: number): boolean;
}
