import type { AttributeProto, ModelProto } from 'onnx-buf';
import { sum } from '../../../shared/lists.ts';
import { nodesIn } from '../../../shared/onnx/walk.ts';
import { checkFreeSpace, readRange } from '../blobs.ts';
import { attributeNamed } from '../nodes.ts';
import type { Job } from './job.ts';
import { besideFile } from './model-files.ts';

/** The attributes that name a file of compiled code. By default a node embeds its code instead. */
function fileAttributes(model: ModelProto): AttributeProto[] {
  return nodesIn(model).flatMap((node) => {
    if (node.opType !== 'EPContext' || attributeNamed(node, 'embed_mode')?.i !== 0n) return [];
    // A node that shares another's code may name nothing.
    const attribute = attributeNamed(node, 'ep_cache_context');
    return attribute?.s.length ? attribute : [];
  });
}

const textOf = ({ s }: AttributeProto): string => Buffer.from(s).toString();

/** The files of compiled code that a model names: once it is stored, their hashes. */
export function compiledFilesOf(model: ModelProto): string[] {
  return [...new Set(fileAttributes(model).map(textOf))];
}

/** Stores the files of compiled code, and makes the model name them by hash. */
export async function storeCompiledFiles(
  { files, blobs, report }: Job,
  model: ModelProto,
  graphName: string,
): Promise<void> {
  const names = compiledFilesOf(model).map((location) => besideFile(graphName, location));
  if (names.length === 0) return;
  checkFreeSpace(
    blobs.folder,
    sum(names.map((name) => files.sizeOf(name) + files.bytesToFetch(name))),
  );
  report({ text: 'Storing compiled code' });
  const hashes = new Map<string, string>();
  for (const attribute of fileAttributes(model)) {
    const name = besideFile(graphName, textOf(attribute));
    const hash =
      hashes.get(name) ??
      (await blobs.write(readRange(await files.open(name), 0, files.sizeOf(name)))).hash;
    hashes.set(name, hash);
    attribute.s = Buffer.from(hash);
  }
}
