// Folders as Ollama, LM Studio and huggingface_hub lay them out.
import { createHash } from 'node:crypto';
import fs from 'node:fs';
import path from 'node:path';

type Content = string | Uint8Array | object;

const bytesOf = (content: Content) =>
  typeof content === 'string' || content instanceof Uint8Array ? content : JSON.stringify(content);
const sha256 = (content: Content) => createHash('sha256').update(bytesOf(content)).digest('hex');

export function write(folder: string, files: Record<string, Content>) {
  for (const [name, content] of Object.entries(files)) {
    fs.mkdirSync(path.dirname(path.join(folder, name)), { recursive: true });
    fs.writeFileSync(path.join(folder, name), bytesOf(content));
  }
  return folder;
}

/** `place` is HOST/NAMESPACE/MODEL/TAG, or MODEL/TAG for Ollama's library. Returns the manifest's path. */
export function pullIntoOllama(store: string, place: string, layers: Record<string, Content>) {
  const stored = (mediaType: string, content: Content) => {
    write(store, { [`blobs/sha256-${sha256(content)}`]: content });
    return { mediaType, digest: `sha256:${sha256(content)}`, size: bytesOf(content).length };
  };
  const library = place.split('/').length === 2 ? 'registry.ollama.ai/library' : '';
  const manifest = path.join('manifests', library, place);
  write(store, {
    [manifest]: {
      schemaVersion: 2,
      mediaType: 'application/vnd.docker.distribution.manifest.v2+json',
      config: stored('application/vnd.docker.container.image.v1+json', { model_format: 'gguf' }),
      layers: Object.entries(layers).map(([kind, content]) =>
        stored(`application/vnd.ollama.image.${kind}`, content),
      ),
    },
  });
  return path.join(store, manifest);
}

/** Without `links`, as on Windows without Developer Mode. Returns the snapshot's folder. */
export function downloadIntoCache(
  cache: string,
  repository: string,
  files: Record<string, Content>,
  { revision = 'a', ref = 'main', links = process.platform !== 'win32' } = {},
) {
  const folder = path.join(cache, `models--${repository.replace('/', '--')}`);
  const snapshot = path.join(folder, 'snapshots', revision.repeat(40));
  write(folder, { [`refs/${ref}`]: revision.repeat(40) });
  if (!links) return write(snapshot, files);
  for (const [name, content] of Object.entries(files)) {
    const [link, blob] = [path.join(snapshot, name), `blobs/${sha256(content)}`];
    write(folder, { [blob]: content });
    fs.mkdirSync(path.dirname(link), { recursive: true });
    fs.symlinkSync(path.relative(path.dirname(link), path.join(folder, blob)), link);
  }
  return snapshot;
}

/** All that changes if anything below a folder is written, linked, moved or touched. */
export function stateOf(folder: string) {
  return ['', ...fs.readdirSync(folder, { recursive: true, encoding: 'utf8' })].map((name) => {
    const { size, mtimeMs, ctimeMs, nlink, mode } = fs.lstatSync(path.join(folder, name));
    return { name, size, mtimeMs, ctimeMs, nlink, mode };
  });
}
