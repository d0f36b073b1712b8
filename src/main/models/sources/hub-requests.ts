import { unescape } from 'node:querystring';
import { setTimeout as sleep } from 'node:timers/promises';
import { fetch, type Response } from 'undici';
import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import { HUB_LOGIN, TOKEN_SOURCES, type TokenSource } from '../../../shared/hub.ts';
import { ignore } from '../../../shared/waiting.ts';
import { connectionFailure, SystemDispatcher } from '../../programs/downloads/connection.ts';
import { hubUrl } from '../hub-token.ts';
import type { HubToken, Report } from './job.ts';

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
const UNAUTHORIZED = 401;

const GIVE_TOKEN = `in the window, with "${HUB_LOGIN}", or as HF_TOKEN`;
const RENEWALS: Record<TokenSource, string> = {
  variable: 'Renew HF_TOKEN, or unset it.',
  typed: `Give another, in the window or with "${HUB_LOGIN}"; or delete it with "stagecoach hub logout".`,
  hf_login: `Run "hf auth login" again, or give a token ${GIVE_TOKEN}.`,
};

export type HubHeaders = Record<string, string>;

export function backoffMs(failures: number): number {
  return 250 * 2 ** failures;
}

/** The hub, as the owner's token sees it. */
export class Hub {
  readonly url = hubUrl();
  private readonly dispatcher = new SystemDispatcher(
    (Number(process.env.HF_HUB_DOWNLOAD_TIMEOUT) || 30) * 1000,
  );
  private isTokenStale = false;

  constructor(
    private readonly token: HubToken | undefined,
    readonly report: Report = ignore,
  ) {}

  get sendsToken(): boolean {
    return this.token !== undefined && !this.isTokenStale;
  }

  /**
   * Resolves with a successful reply, waiting out a rate limit or a passing fault. A refusal is a
   * StagecoachError, and a broken connection is not. Errors call the thing asked for `what`.
   */
  async ask(url: string, what: string, headers?: HubHeaders): Promise<Response> {
    for (let tries = 1; ; tries++) {
      const response = await this.fetch(url, headers);
      if (response.ok) return response;
      await response.body?.cancel();
      const { status } = response;
      // The owner never gave us that token, so its expiry must not stop a public download.
      if (status === UNAUTHORIZED && this.sendsToken && this.token?.source === 'hf_login') {
        this.isTokenStale = true;
        return this.ask(url, what, headers);
      }
      const mayPass = status === 408 || status === TOO_MANY_REQUESTS || status >= 500;
      const seconds = secondsToWait(response);
      if (!mayPass || tries === TRIES || (seconds ?? 0) > LONGEST_WAIT_SECONDS)
        throw this.refusal(what, response);
      if (seconds !== undefined) this.report({ text: `Waiting ${seconds} s, as the hub asks` });
      // The hub counts whole seconds, so its window may last up to one more.
      await sleep(seconds === undefined ? backoffMs(tries) : 1000 * (seconds + 1));
    }
  }

  /** The name of the token's account, or null if the hub can't be reached or, as a mirror, can't tell. */
  async account(): Promise<string | null> {
    const response = await this.fetch(`${this.url}/api/whoami-v2`).catch(() => undefined);
    if (response?.status === UNAUTHORIZED) {
      throw new StagecoachError(
        'invalid_request',
        `${this.url} does not accept that token, so it was not stored.`,
        `Copy it again, or make a new one at ${this.url}/settings/tokens.`,
      );
    }
    const body: unknown = response?.ok && (await response.json().catch(ignore));
    return z.object({ name: z.string().max(100) }).safeParse(body).data?.name ?? null;
  }

  failure(what: string, error: unknown): StagecoachError {
    return connectionFailure(what, this.url, error, 'add it again; the download resumes');
  }

  /** A listing's next page may be on any server. On a redirect to another, fetch drops the token itself. */
  private async fetch(url: string, headers?: HubHeaders): Promise<Response> {
    const isOnHub = new URL(url).origin === new URL(this.url).origin;
    const token = isOnHub && this.sendsToken ? this.token : undefined;
    const credentials = token && { authorization: `Bearer ${token.text}` };
    return fetch(url, { dispatcher: this.dispatcher, headers: { ...headers, ...credentials } });
  }

  private refusal(what: string, response: Response): StagecoachError {
    const { status, headers } = response;
    const refused = (why: string, remedy: string): StagecoachError => {
      const message = `${this.url} does not give out ${what} (HTTP ${status})${why}.`;
      return new StagecoachError('download_failed', message, remedy);
    };
    if (status === TOO_MANY_REQUESTS) {
      const seconds = secondsToWait(response) ?? LONGEST_WAIT_SECONDS;
      const higherLimit = this.sendsToken
        ? ''
        : ` A token has a higher limit: give one ${GIVE_TOKEN}.`;
      return refused(
        ': it has had too many requests',
        `Add it again in ${seconds} s; the download resumes.${higherLimit}`,
      );
    }
    const isInvalid =
      (status === UNAUTHORIZED && this.isTokenStale) ||
      headers.get('x-error-message')?.startsWith('Invalid credentials');
    if (isInvalid) {
      const source = this.token?.source ?? 'variable';
      return refused(`: it does not accept ${TOKEN_SOURCES[source]}`, RENEWALS[source]);
    }
    if (headers.get('x-error-code') === 'GatedRepo') {
      return refused(
        ': the model is gated',
        `Ask for access on the model's page, and give a token of that account ${GIVE_TOKEN}.`,
      );
    }
    if (headers.get('x-error-code') === 'RevisionNotFound')
      return refused(
        ': it has no such revision',
        'Check the branch, tag or commit in the address.',
      );
    // To someone without a token, a repository that doesn't exist is a 401.
    if ([UNAUTHORIZED, 403, 404].includes(status)) {
      return refused(
        ', and no such file is here',
        `Check the spelling. For a gated or private model, give a token with access ${GIVE_TOKEN}.`,
      );
    }
    return refused('', 'Add it again later; the download resumes.');
  }
}

/** Every reply has a RateLimit header. It asks for a wait only if no requests remain (`r=0`). */
function secondsToWait({ headers }: Response): number | undefined {
  const seconds =
    /;\s*r=0\s*;\s*t=(\d+)/.exec(headers.get('ratelimit') ?? '')?.[1] ??
    /^\d+$/.exec(headers.get('retry-after') ?? '')?.[0];
  return seconds === undefined ? undefined : Number(seconds);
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
