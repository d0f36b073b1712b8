import { unescape } from 'node:querystring';
import { setTimeout as sleep } from 'node:timers/promises';
import { EnvHttpProxyAgent, fetch, type Response } from 'undici';
import { messageOf, StagecoachError } from '../../../shared/errors.ts';
import type { Report } from './job.ts';

export interface HubAddress {
  readonly repository: string;
  readonly revision: string;
  /** A file or folder in the repository, or ''. */
  readonly inside: string;
  /** The variant of a GGUF model, such as Q4_K_M. */
  readonly quant?: string;
}

const TRIES = 4;
/** The hub counts requests in windows of five minutes. */
const LONGEST_WAIT_SECONDS = 300;
const TOO_MANY_REQUESTS = 429;

const { HF_ENDPOINT, HF_TOKEN, HF_HUB_DOWNLOAD_TIMEOUT } = process.env;
export const HUB_URL = (HF_ENDPOINT ?? '').replace(/\/+$/, '') || 'https://huggingface.co';
export const HAS_TOKEN = Boolean(HF_TOKEN);
const stallMs = (Number(HF_HUB_DOWNLOAD_TIMEOUT) || 30) * 1000;
const dispatcher = new EnvHttpProxyAgent({ headersTimeout: stallMs, bodyTimeout: stallMs });

export type HubHeaders = Record<string, string>;

export function backoffMs(failures: number): number {
  return 250 * 2 ** failures;
}

/**
 * Resolves with a successful reply, waiting out a rate limit or a passing fault. A refusal is a
 * StagecoachError, and a broken connection is not. Errors call the thing asked for `what`.
 */
export async function askHub(
  url: string,
  what: string,
  report: Report,
  headers?: HubHeaders,
): Promise<Response> {
  // fetch drops the token when a redirect leaves the hub.
  const credentials = HF_TOKEN ? { authorization: `Bearer ${HF_TOKEN}` } : {};
  for (let tries = 1; ; tries++) {
    const response = await fetch(url, { dispatcher, headers: { ...headers, ...credentials } });
    if (response.ok) return response;
    await response.body?.cancel();
    const { status } = response;
    const mayPass = status === 408 || status === TOO_MANY_REQUESTS || status >= 500;
    const seconds = secondsToWait(response);
    if (!mayPass || tries === TRIES || (seconds ?? 0) > LONGEST_WAIT_SECONDS)
      throw refusal(what, response);
    if (seconds !== undefined) report({ text: `Waiting ${seconds} s, as the hub asks` });
    // The hub counts whole seconds, so its window may last up to one more.
    await sleep(seconds === undefined ? backoffMs(tries) : 1000 * (seconds + 1));
  }
}

/** Every reply has a RateLimit header. It asks for a wait only if no requests remain (`r=0`). */
function secondsToWait({ headers }: Response): number | undefined {
  const seconds =
    /;\s*r=0\s*;\s*t=(\d+)/.exec(headers.get('ratelimit') ?? '')?.[1] ??
    /^\d+$/.exec(headers.get('retry-after') ?? '')?.[0];
  return seconds === undefined ? undefined : Number(seconds);
}

function refusal(what: string, response: Response): StagecoachError {
  const { status, headers } = response;
  const refused = (why: string, remedy: string): StagecoachError => {
    const message = `${HUB_URL} does not give out ${what} (HTTP ${status})${why}.`;
    return new StagecoachError('download_failed', message, remedy);
  };
  if (status === TOO_MANY_REQUESTS) {
    const seconds = secondsToWait(response) ?? LONGEST_WAIT_SECONDS;
    const higherLimit = HF_TOKEN ? '' : ' With HF_TOKEN set, the limit is higher.';
    return refused(
      ': it has had too many requests',
      `Add it again in ${seconds} s; the download resumes.${higherLimit}`,
    );
  }
  if (headers.get('x-error-code') === 'GatedRepo') {
    return refused(
      ': the model is gated',
      "Ask for access on the model's page, and set HF_TOKEN to a token of that account.",
    );
  }
  if (headers.get('x-error-code') === 'RevisionNotFound')
    return refused(': it has no such revision', 'Check the branch, tag or commit in the address.');
  if (headers.get('x-error-message')?.startsWith('Invalid credentials'))
    return refused(': it does not accept the token', 'Renew HF_TOKEN, or unset it.');
  // To someone without a token, a repository that doesn't exist is a 401.
  if ([401, 403, 404].includes(status)) {
    return refused(
      ', and no such file is here',
      'Check the spelling. For a gated or private model, set HF_TOKEN to a token with access.',
    );
  }
  return refused('', 'Add it again later; the download resumes.');
}

export function hubFailure(what: string, error: unknown): StagecoachError {
  if (error instanceof StagecoachError) return error;
  const cause = error instanceof Error && error.cause ? error.cause : error;
  return new StagecoachError(
    'download_failed',
    `${what} could not be fetched from ${HUB_URL}: ${messageOf(cause)}.`,
    'Check the connection and HTTPS_PROXY, then add it again; the download resumes.',
  );
}

/** Reads `OWNER/NAME`, `OWNER/NAME:QUANT`, `OWNER/NAME/PATH`, or the URL of a model, a file or a folder. */
export function parseHubAddress(source: string): HubAddress | undefined {
  const site = /^(https?:\/\/)?(www\.)?(huggingface\.co|hf\.co)\//i;
  const text = source.trim();
  const rest = text
    .replace(site, '')
    .replace(/[?#].*$/, '')
    .replace(/\/$/, '');
  const form =
    /^(\w[\w.-]*\/\w[\w.-]*)(?::([\w.-]+)|(?:\/(?:tree|blob|resolve)\/([^/]+))?(?:\/(.+))?)$/;
  const [, repository, quant, revision = 'main', inside = ''] = form.exec(rest) ?? [];
  // "models/net.onnx" is a mistyped path, not a repository.
  const looksLikeFile =
    !site.test(text) && /\.(onnx|zip|json|safetensors|gguf)$/i.test(repository ?? '');
  if (repository === undefined || looksLikeFile) return undefined;
  // Unlike decodeURIComponent, this takes a % that starts no escape.
  return { repository, revision: unescape(revision), inside: unescape(inside), quant };
}
