import { messageOf } from '../../src/shared/errors.ts';

const TIMEOUT_MS = 600_000;

export async function download(url: string, remedy: string): Promise<Buffer> {
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    return Buffer.from(await response.arrayBuffer());
  } catch (cause) {
    throw new Error(`${url} could not be downloaded (${messageOf(cause)}). ${remedy}`, { cause });
  }
}
