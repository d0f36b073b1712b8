// A thinking block's signature. Clients drop a block without one, and send it back unchanged. It proves
// nothing here, and only carries the thoughts that a client asked not to be shown.

const PREFIX = 'stagecoach:';

export function signatureOf(omittedThoughts: string): string {
  return PREFIX + Buffer.from(omittedThoughts).toString('base64');
}

/** Another server's signature holds nothing that we can read. */
export function thoughtsIn(block: { thinking: string; signature?: string | null }): string {
  const { thinking, signature } = block;
  if (thinking !== '' || !signature?.startsWith(PREFIX)) return thinking;
  return Buffer.from(signature.slice(PREFIX.length), 'base64').toString();
}
