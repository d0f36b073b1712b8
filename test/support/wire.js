// Stage protocol frames, written from docs/protocol.md and sharing no code with the product.
import { pack, unpack } from 'msgpackr';

export function frame({ tensors = [], ...header }) {
  const described = tensors.map(({ name, dtype, shape, data }) => ({
    name,
    dtype,
    shape,
    nbytes: data.length,
  }));
  const fields = { ...header, tensors: described };
  return rawFrame(
    header.version === 2 ? pack(fields) : JSON.stringify(fields),
    ...tensors.map(({ data }) => data),
  );
}

export function rawFrame(header, ...payloads) {
  const length = Buffer.alloc(4);
  length.writeUInt32BE(Buffer.byteLength(header));
  return Buffer.concat([length, Buffer.from(header), ...payloads]);
}

export async function* readFrames(socket) {
  let unread = Buffer.alloc(0);
  for await (const chunk of socket) {
    unread = Buffer.concat([unread, chunk]);
    while (unread.length >= 4 && unread.length >= 4 + unread.readUInt32BE()) {
      let end = 4 + unread.readUInt32BE();
      const bytes = unread.subarray(4, end);
      const isJson = bytes[0] === '{'.charCodeAt(0);
      const header = isJson ? JSON.parse(bytes) : unpack(bytes);
      const tensors = header.tensors.map((tensor) => ({
        ...tensor,
        data: new Uint8Array(unread.subarray(end, (end += tensor.nbytes))),
      }));
      if (unread.length < end) break;
      unread = unread.subarray(end);
      yield { ...header, tensors, isJson };
    }
  }
}
