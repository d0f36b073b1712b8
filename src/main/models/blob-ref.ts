import { z } from 'zod';

export const hashSchema = z.string().regex(/^[0-9a-f]{64}$/, { abort: true });

/** A stored file, named by its SHA-256. */
export const blobSchema = z.object({ hash: hashSchema, bytes: z.int().nonnegative() });
export type BlobRef = z.infer<typeof blobSchema>;

/** The files that a part of a manifest names, at any depth. */
export function blobsIn(value: unknown): BlobRef[] {
  if (!(value instanceof Object)) return [];
  const isBlob = 'hash' in value && 'bytes' in value && blobSchema.safeParse(value).success;
  return isBlob ? [value as BlobRef] : Object.values(value).flatMap(blobsIn);
}
