// How a download reaches the internet: through this PC's proxy, and trusting this PC's certificates.
import fs from 'node:fs';
import tls from 'node:tls';
import { Dispatcher, EnvHttpProxyAgent } from 'undici';
import { codeOf, messageOf, StagecoachError } from '../../../shared/errors.ts';
import { isLoopback } from '../../../shared/settings.ts';

/** Where Debian's and Fedora's families keep all that the system trusts. */
const LINUX_BUNDLES = ['/etc/ssl/certs/ca-certificates.crt', '/etc/pki/tls/certs/ca-bundle.crt'];
const UNTRUSTED = /^(SELF_SIGNED_CERT|DEPTH_ZERO_SELF_SIGNED|UNABLE_TO_(GET_ISSUER|VERIFY_LEAF))/;

const windows = process.platform === 'win32' ? await import('./windows-proxy.ts') : undefined;

/** Node's own, and the system's: a company's proxy or a virus scanner signs with one of those. */
function trustedCertificates(): string[] {
  // Node has this function since 22.15.
  const { getCACertificates } = tls as { getCACertificates?: (store: string) => string[] };
  if (getCACertificates) return ['default', 'system'].flatMap((store) => getCACertificates(store));
  const { NODE_EXTRA_CA_CERTS, SSL_CERT_FILE } = process.env;
  const files = [NODE_EXTRA_CA_CERTS ?? '', ...(SSL_CERT_FILE ? [SSL_CERT_FILE] : LINUX_BUNDLES)];
  const texts = files.filter(fs.existsSync).map((file) => fs.readFileSync(file, 'utf8'));
  return [...tls.rootCertificates, ...texts];
}

/** The variables come before the system's settings. An empty text means a direct connection. */
function proxyFor(url: URL): string {
  const variable = (name: string): string | undefined =>
    process.env[name] ?? process.env[name.toUpperCase()];
  const names = url.protocol === 'https:' ? ['https_proxy', 'http_proxy'] : ['http_proxy'];
  const proxy =
    names.map(variable).find(Boolean) ??
    (isLoopback(url.hostname) ? undefined : windows?.windowsProxyFor(url));
  if (!proxy) return '';
  return proxy.includes('://') ? proxy : `http://${proxy}`;
}

/** Chooses the proxy for each server anew, since a redirect may lead to one that has another. */
export class SystemDispatcher extends Dispatcher {
  private readonly agents = new Map<string, Dispatcher>();
  private secureContext: tls.SecureContext | undefined;

  /** A connection that is silent for `stallMs` fails. */
  constructor(private readonly stallMs: number) {
    super();
  }

  override dispatch(
    options: Dispatcher.DispatchOptions,
    handler: Dispatcher.DispatchHandler,
  ): boolean {
    const url = new URL(options.origin ?? '');
    const agent = this.agents.get(url.origin) ?? this.agentFor(url);
    this.agents.set(url.origin, agent);
    return agent.dispatch(options, handler);
  }

  private agentFor(url: URL): Dispatcher {
    const proxy = proxyFor(url);
    // Parsing the certificates takes a tenth of a second.
    if (url.protocol === 'https:' || proxy.startsWith('https:'))
      this.secureContext ??= tls.createSecureContext({ ca: trustedCertificates() });
    const trust = { secureContext: this.secureContext };
    // This agent applies NO_PROXY.
    return new EnvHttpProxyAgent({
      ...{ httpProxy: proxy, httpsProxy: proxy },
      ...{ connect: trust, requestTls: trust, proxyTls: trust },
      ...{ headersTimeout: this.stallMs, bodyTimeout: this.stallMs },
    });
  }
}

/** Explains a broken connection. `next` says what to do once it is mended, as "install it again". */
export function connectionFailure(
  what: string,
  site: string,
  error: unknown,
  next: string,
): StagecoachError {
  if (error instanceof StagecoachError) return error;
  let cause = error;
  while (cause instanceof Error && cause.cause) cause = cause.cause;
  const reason = messageOf(cause) || String(codeOf(cause));
  const check = UNTRUSTED.test(String(codeOf(cause)))
    ? "If a proxy or a virus scanner signs this PC's traffic, add its certificate to the system's, or name its file in NODE_EXTRA_CA_CERTS"
    : reason.includes('Proxy response (407)')
      ? 'The proxy wants a login. Set HTTPS_PROXY to http://USER:PASSWORD@HOST:PORT'
      : "Check the connection, and the system's proxy or HTTPS_PROXY";
  const message = `${what} could not be fetched from ${site}: ${reason}.`;
  return new StagecoachError('download_failed', message, `${check}, then ${next}.`);
}
