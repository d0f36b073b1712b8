import { unescape } from 'node:querystring';

export interface HubAddress {
  readonly repository: string;
  readonly revision: string;
  /** A file or folder in the repository, or ''. */
  readonly inside: string;
}

/** Reads `OWNER/NAME`, or the URL of a model, or of one of its files or folders. */
export function parseHubAddress(source: string): HubAddress | undefined {
  const site = /^(https?:\/\/)?(www\.)?(huggingface\.co|hf\.co)\//i;
  const text = source.trim();
  const rest = text
    .replace(site, '')
    .replace(/[?#].*$/, '')
    .replace(/\/$/, '');
  const match = /^(\w[\w.-]*\/\w[\w.-]*)(?:\/(?:tree|blob|resolve)\/([^/]+)(?:\/(.+))?)?$/.exec(
    rest,
  );
  const [, repository, revision = 'main', inside = ''] = match ?? [];
  // "models/net.onnx" is a mistyped path, not a repository.
  const looksLikeFile =
    !site.test(text) && /\.(onnx|zip|json|safetensors)$/i.test(repository ?? '');
  if (repository === undefined || looksLikeFile) return undefined;
  // Unlike decodeURIComponent, this takes a % that starts no escape.
  return { repository, revision: unescape(revision), inside: unescape(inside) };
}
