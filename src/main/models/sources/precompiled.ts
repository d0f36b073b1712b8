// A graph with compiled code in it, as `EPContext` nodes: what it was made for, and the files that it names.
import type { AttributeProto, ModelProto, NodeProto } from 'onnx-buf';
import { StagecoachError } from '../../../shared/errors.ts';
import { at, sum } from '../../../shared/lists.ts';
import { nodesIn } from '../../../shared/onnx/walk.ts';
import {
  IR_WEIGHTS,
  lacksTarget,
  PORTABLE_REMEDY,
  type CompiledFor,
} from '../../../shared/precompiled.ts';
import { deviceSchema, PROVIDERS } from '../../../shared/protocol/providers.ts';
import { checkFreeSpace, readRange } from '../blobs.ts';
import { attributeNamed, makeNode, textAttribute } from '../nodes.ts';
import type { Job } from './job.ts';
import { besideFile } from './model-files.ts';

const CODE = 'ep_cache_context';

const contextsIn = (model: ModelProto): NodeProto[] =>
  nodesIn(model).filter(({ opType }) => opType === 'EPContext');
/** By default a node embeds its code instead. */
const namesFile = (node: NodeProto): boolean => attributeNamed(node, 'embed_mode')?.i === 0n;

/** The attributes that name a file of compiled code. A node that shares another's code may name nothing. */
function fileAttributes(model: ModelProto): AttributeProto[] {
  return contextsIn(model)
    .filter(namesFile)
    .flatMap(({ attribute }) => attribute)
    .filter(({ name, s }) => [CODE, IR_WEIGHTS].includes(name) && s.length > 0);
}

const textOf = ({ s }: AttributeProto): string => Buffer.from(s).toString();

/** The files of compiled code that a model names: once it is stored, their hashes. */
export function compiledFilesOf(model: ModelProto): string[] {
  return [...new Set(fileAttributes(model).map(textOf))];
}

/** Undefined for a graph without compiled code, and if that doesn't name its provider. */
export function compiledTargetOf(model: ModelProto): CompiledFor | undefined {
  const node = contextsIn(model).find((one) => textAttribute(one, 'source'));
  if (!node) return undefined;
  const source = (textAttribute(node, 'source') ?? '').replace(/[^\w.-]/g, '').slice(0, 100);
  // Qualcomm's own tools write "Qnn".
  const known = PROVIDERS.find(({ ep, name }) =>
    [ep, name.toLowerCase()].includes(source.toLowerCase()),
  );
  const device = deviceSchema.safeParse(textAttribute(node, 'DeviceClass')?.toLowerCase()).data;
  return { provider: known?.name ?? source, ...(device && { device }) };
}

/** Throws, before any weights are fetched, if a graph was made for something that isn't here. */
export function checkMadeFor(
  { providers, device }: Job,
  model: ModelProto,
  graphName: string,
): void {
  const functions = new Set(model.functions.map(({ domain }) => domain));
  const own = nodesIn(model).find(
    ({ domain }) => domain.startsWith('com.ryzenai') && !functions.has(domain),
  );
  if (own) {
    throw new StagecoachError(
      'weight_format_unsupported',
      `"${graphName}" needs the operator ${own.opType} of AMD's own Ryzen AI runtime, which Stagecoach does not load.`,
      PORTABLE_REMEDY,
    );
  }
  const target = compiledTargetOf(model);
  if (target && providers?.includes(target.provider) === false)
    throw lacksTarget(`"${graphName}"`, { device, ...target });
}

/** Stores the files of compiled code, and makes the model name them by hash. */
export async function storeCompiledFiles(
  { files, blobs, report }: Job,
  model: ModelProto,
  graphName: string,
): Promise<void> {
  for (const node of contextsIn(model)) {
    // Of two with one name, the runtime may read another than we have checked.
    if (new Set(node.attribute.map(({ name }) => name)).size < node.attribute.length) {
      const message = `In "${graphName}", the node "${node.name}" has an attribute twice.`;
      throw new StagecoachError('file_damaged', message, 'Download or export it again.');
    }
    node.attribute = node.attribute.filter(({ name }) => name !== IR_WEIGHTS);
    const stem = namesFile(node) && /^(.*)\.xml$/is.exec(textAttribute(node, CODE) ?? '')?.[1];
    // OpenVINO looks for an IR's weights beside it.
    if (stem)
      node.attribute.push(at(makeNode('', [], [], { [IR_WEIGHTS]: `${stem}.bin` }).attribute, 0));
  }
  const names = compiledFilesOf(model).map((location) => besideFile(graphName, location));
  if (names.length === 0) return;
  checkFreeSpace(
    blobs.folder,
    sum(names.map((name) => files.sizeOf(name) + files.bytesToFetch(name))),
  );
  const hashes = new Map<string, string>();
  for (const attribute of fileAttributes(model)) {
    const name = besideFile(graphName, textOf(attribute));
    const file = await files.open(name);
    report({ text: 'Storing compiled code' });
    const hash =
      hashes.get(name) ?? (await blobs.write(readRange(file, 0, files.sizeOf(name)))).hash;
    hashes.set(name, hash);
    attribute.s = Buffer.from(hash);
  }
}
