export const ARCHITECTURES = ['x64', 'arm64'] as const;

/** The kind of machine that a package is for, in Node's words. */
export interface Target {
  readonly platform: 'win32' | 'linux';
  readonly arch: (typeof ARCHITECTURES)[number];
}

/** The target's file in resources/kernels. */
export function kernelLibraryName({ platform, arch }: Target): string {
  return `${platform}-${arch}.${platform === 'win32' ? 'dll' : 'so'}`;
}
