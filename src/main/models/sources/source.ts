import fs from 'node:fs';
import path from 'node:path';
import { pipeline } from 'node:stream/promises';
import { codeOf, messageOf, StagecoachError } from '../../../shared/errors.ts';
import { sum } from '../../../shared/lists.ts';
import { checkFreeSpace, sha256 } from '../blobs.ts';
import { withZip } from '../zip.ts';
import { Hub, parseHubAddress } from './hub-requests.ts';
import { refuseImpostor } from './impostors.ts';
import type { Download, ImportRequest, Report } from './job.ts';
import { FolderFiles, type ModelFiles } from './model-files.ts';
import { ownPartsOf, type Origin } from './naming.ts';
import { isOllamaManifest, openOllamaModel } from './stores/ollama.ts';

export interface Source extends Origin {
  /** What another program calls the model, and what that program has of it that an import leaves out. */
  readonly name?: string;
  readonly notes?: readonly string[];
  /** Whether this is only the base of what was named. Opened with a base, the source is its adapter. */
  readonly isBase?: boolean;
  /** The variant of a GGUF model that its address names. */
  readonly quant?: string;
  /** What was downloaded. Ask only after a successful import. */
  readonly downloaded?: () => Download;
}

/** Exporters put the graphs in onnx/, and the tokenizer and the pooling's recipe one folder up. */
function rootOf(folder: string): string {
  const parent = path.dirname(folder);
  const has = (place: string, name: string): boolean => fs.existsSync(path.join(place, name));
  return ['tokenizer.json', 'modules.json'].some((name) => has(parent, name) && !has(folder, name))
    ? parent
    : folder;
}

export async function openSource(request: ImportRequest, report: Report): Promise<Source> {
  const { source, stagingFolder, downloadFolder } = request;
  const hub = path.isAbsolute(source) ? undefined : parseHubAddress(source);
  if (hub) {
    const { HubFiles } = await import('./hub-files.ts');
    const files = await HubFiles.connect(hub, downloadFolder, new Hub(request.hubToken, report));
    const { repository, inside: picked, quant } = hub;
    return { files, picked, quant, parts: [], repository, downloaded: () => files.downloaded() };
  }
  const opened = openInPlace(source, request.base !== undefined);
  if (!/\.zip$/i.test(source) || !opened.files.has(opened.picked)) return opened;
  const unpacked = path.join(stagingFolder, 'unpacked');
  await unzip(source, unpacked, report);
  return { files: new FolderFiles(unpacked), picked: '', parts: opened.parts };
}

/** A file or folder on this PC. */
export function openInPlace(source: string, hasBase = false): Source {
  const stats = path.isAbsolute(source)
    ? fs.statSync(source, { throwIfNoEntry: false })
    : undefined;
  if (!stats) {
    throw new StagecoachError(
      'file_unreadable',
      `"${source}" is no file, folder or Hugging Face model.`,
      'Check the path, or give an id such as HuggingFaceTB/SmolLM2-135M-Instruct.',
    );
  }
  if (stats.isFile() && isOllamaManifest(source))
    return { ...openOllamaModel(source, hasBase), parts: [] };
  const parts = ownPartsOf(source, stats.isFile());
  const root = rootOf(stats.isFile() ? path.dirname(source) : source);
  const picked = path.relative(root, source).replaceAll(path.sep, '/');
  if (stats.isFile()) refuseImpostor(source, path.basename(source));
  return { files: new FolderFiles(root, picked), picked, parts };
}

/** Tells a model's main file on this PC from any other, and from its own later versions, without reading it. */
export async function fingerprintOf(files: ModelFiles, name: string): Promise<string | undefined> {
  if (!(files instanceof FolderFiles) || !files.has(name)) return undefined;
  const file = await files.open(name);
  const { size, mtimeMs } = await fs.promises.stat(file);
  return sha256(Buffer.from([file, size, mtimeMs].join('\0')));
}

async function unzip(file: string, folder: string, report: Report): Promise<void> {
  fs.mkdirSync(folder);
  try {
    await withZip(file, async (entries) => {
      const totalBytes = sum(entries.map(({ bytes }) => bytes));
      checkFreeSpace(folder, 2 * totalBytes);
      let doneBytes = 0;
      for (const entry of entries) {
        report({ text: 'Unpacking', done_bytes: doneBytes, total_bytes: totalBytes });
        // A link is unpacked as a plain file, so nothing can lead out of the folder.
        const target = path.join(folder, entry.name);
        if (fs.existsSync(target)) throw new Error(`it holds "${entry.name}" twice`);
        fs.mkdirSync(path.dirname(target), { recursive: true });
        await pipeline(entry.read(), fs.createWriteStream(target));
        doneBytes += entry.bytes;
      }
    });
  } catch (error) {
    if (error instanceof StagecoachError || codeOf(error) === 'ENOSPC') throw error;
    const reason = messageOf(error);
    throw new StagecoachError(
      /^(invalid relative|absolute) path/.test(reason) ? 'path_escapes_model' : 'file_damaged',
      `"${path.basename(file)}" can't be unpacked: ${reason}.`,
      /compression method|the limit is|more than \d+ parts/.test(reason)
        ? 'Unpack it yourself, and add the folder.'
        : 'Download or pack it again.',
    );
  }
}
