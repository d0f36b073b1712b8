import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import http from 'node:http';
import https from 'node:https';
import path from 'node:path';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { orSkip } from '../support/available.ts';
import { launchChromium } from '../support/browser.ts';
import { stagecoach } from '../support/cli.ts';
import { folderWith, newFolder } from '../support/folders.ts';
import { dense } from '../support/graphs.ts';
import { openHost } from '../support/host.ts';
import { listen, startHub, startProxy } from '../support/hub-server.ts';
import { operate } from '../support/page.ts';

const TOKEN = 'hf_GoodSecret';
const MODEL = { 'model.onnx': dense() };

/** A hub that knows one token, which its model needs unless it `isPublic`. */
async function guardedHub(isPublic = false) {
  const hub = await startHub(MODEL);
  hub.front = ({ url, headers: { authorization } }, response) => {
    const refuse = (headers: http.OutgoingHttpHeaders) => response.writeHead(401, headers).end();
    if (authorization && authorization !== `Bearer ${TOKEN}`)
      return refuse({ 'x-error-message': 'Invalid credentials in Authorization header' });
    if (url === '/api/whoami-v2') return response.end('{"name": "ada"}');
    return !authorization && !isPublic && refuse({ 'x-error-code': 'GatedRepo' });
  };
  const env = { HF_ENDPOINT: hub.url, HF_HOME: hub.home, HF_TOKEN: '' };
  const command = (words: string[], input: string | Buffer = '', more = {}) =>
    stagecoach(hub.home, words, { input, env: { ...env, ...more } });
  return Object.assign(hub, { env, command });
}

function filesHolding(folder: string, text: string) {
  return fs
    .readdirSync(folder, { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .filter((entry) => fs.readFileSync(path.join(entry.parentPath, entry.name)).includes(text))
    .map(({ name }) => name);
}

describe("the hub's token", () => {
  test('is piped in, opens a gated model, is shown nowhere, and goes with a logout', async () => {
    const hub = await guardedHub();
    expect((await hub.add('owner/net', hub.env)).error.remedy).toContain('stagecoach hub login');
    const outputs = [
      await hub.command(['hub', 'login'], Buffer.from(`\ufeff${TOKEN}\r\n`, 'utf16le')),
    ];
    expect(outputs[0].stdout).toContain('typed into Stagecoach, of the account ada');
    expect(await hub.add('owner/net', hub.env)).toMatchObject({ name: 'net', private: true });
    for (const words of [['hub'], ['status'], ['config', 'get']])
      outputs.push(await hub.command([...words, '--json']));
    expect(outputs.map(({ code }) => code)).toEqual([0, 0, 0, 0]);
    expect(JSON.stringify(outputs)).not.toContain(TOKEN);
    expect(filesHolding(hub.home, TOKEN)).toEqual(['hub-tokens.json']);
    expect(fs.statSync(path.join(hub.home, 'hub-tokens.json')).mode & 0o777).toBe(0o600);
    expect((await hub.command(['hub', 'logout'])).stdout).toContain('use no token');
    expect(filesHolding(hub.home, TOKEN)).toEqual([]);
  });

  test('is neither stored nor repeated if it is wrong, malformed or an argument', async () => {
    const hub = await guardedHub();
    for (const [words, input, env, reason] of [
      [['hub', 'login'], 'hf_WrongSecret', {}, 'does not accept that token'],
      [['hub', 'login'], 'hf_Secret\nhf_Secret', {}, 'signs that no token has'],
      [['hub', 'login', TOKEN], '', {}, 'not taken from the command line'],
      [['hub', 'login', `--token=${TOKEN}`], '', {}, 'not taken from the command line'],
      [['add', 'owner/net'], '', { HF_TOKEN: 'hf_Secret\nx' }, 'The token in HF_TOKEN is'],
    ] as const) {
      const { code, stdout, stderr } = await hub.command([...words], input, env);
      expect([code, stderr]).toEqual([1, expect.stringContaining(reason)]);
      expect(stdout + stderr).not.toContain('Secret');
    }
    expect(filesHolding(hub.home, 'Secret')).toEqual([]);
  });

  test('of "hf auth login" comes after HF_TOKEN, and can be switched off', async () => {
    const hub = await guardedHub();
    const env = { ...hub.env, HF_HOME: folderWith({ token: `${TOKEN}\n` }) };
    const failure = async (more: object) => (await hub.add('owner/net', { ...env, ...more })).error;
    expect((await failure({ HF_TOKEN: 'hf_other' })).message).toContain('the token in HF_TOKEN');
    expect((await failure({ HF_HUB_DISABLE_IMPLICIT_TOKEN: '1' })).message).toContain('is gated');
    expect(await hub.add('owner/net', env)).toMatchObject({ name: 'net' });
    expect(filesHolding(hub.home, TOKEN)).toEqual([]);
  });

  test('of "hf auth login" stops no public download once it has expired', async () => {
    const env = { HF_TOKEN: '', HF_TOKEN_PATH: path.join(folderWith({ old: 'hf_old' }), 'old') };
    expect(await (await guardedHub(true)).add('owner/net', env)).toMatchObject({ name: 'net' });
    expect((await (await guardedHub()).add('owner/net', env)).error.remedy).toContain(
      'Run "hf auth login" again',
    );
  });

  test('that was typed for one hub goes to no other, nor to the server of a next page', async () => {
    const [hub, other] = [await guardedHub(), await startHub(MODEL)];
    await hub.command(['hub', 'login'], TOKEN);
    const { front } = hub;
    const link = `<${other.url}/api/models/owner/net/tree/main>; rel="next"`;
    hub.front = (request, response) =>
      request.url!.includes('/tree/')
        ? response.writeHead(200, { link }).end('[]')
        : front(request, response);
    expect(await hub.add('owner/net', hub.env)).toMatchObject({ name: 'net' });
    const mirrored = await hub.add('owner/net', { ...hub.env, HF_ENDPOINT: other.url });
    expect(mirrored).toMatchObject({ name: 'net' });
    expect([...other.tokens]).toEqual([undefined]);
  });

  test('is asked for in the window where a download needs it', async (context) => {
    const browser = await orSkip(context, launchChromium);
    onTestFinished(() => browser.close());
    const hub = await guardedHub();
    for (const [name, value] of Object.entries(hub.env)) vi.stubEnv(name, value);
    onTestFinished(() => void vi.unstubAllEnvs());
    const { url, home, call } = await openHost({ first_start: false });
    const ui = await operate(await browser.newPage());
    const { page } = ui;
    await page.goto(`${url}/#token=${home.identity().owner_token}`);
    await ui.open('Models');
    await page.getByLabel('Or fetch it from Hugging Face').fill('owner/net');
    await ui.button('Fetch').click();
    const field = page.getByLabel('Hugging Face token');
    await field.fill('hf_wrong');
    await field.press('Enter');
    await page.getByText('does not accept that token').waitFor();
    await ui.audit();
    await field.fill(` ${TOKEN} `);
    await ui.button('Save and try again').dblclick();
    await ui.heading('net').waitFor();

    await page.reload();
    await ui.open('Settings');
    await page.getByLabel('Find a setting').fill('token');
    await ui.expectText(ui.card('Downloads')).toContain('of the account ada');
    expect(await page.content()).not.toContain(TOKEN);
    await ui.button('Forget it').click();
    await ui.expectText(ui.card('Downloads')).toContain('use no token');
    expect(await call('hub', {})).toMatchObject({ token_source: null, typed: null });
  });
});

describe('a download over TLS', () => {
  /** A hub whose certificate nobody has signed, as a company's own authority is not. */
  async function secureHub() {
    const [key, cert] = ['key.pem', 'cert.pem'].map((name) => path.join(newFolder(), name));
    const words = 'req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext';
    const files = ['subjectAltName=DNS:localhost', '-keyout', key, '-out', cert];
    execFileSync('openssl', [...words.split(' '), ...files], { stdio: 'pipe' });
    const hub = await startHub(MODEL);
    const names = new Set();
    const server = https
      .createServer({ key: fs.readFileSync(key), cert: fs.readFileSync(cert) }, hub.answer)
      .on('secureConnection', ({ servername }) => names.add(servername));
    const host = `localhost:${new URL(await listen(server)).port}`;
    const add = (env: object) =>
      hub.add('owner/net', { HF_ENDPOINT: `https://${host}`, no_proxy: '', ...env });
    return { add, cert, host, names };
  }

  test("trusts the system's certificates and NODE_EXTRA_CA_CERTS, and no others", async () => {
    const { add, cert } = await secureHub();
    expect((await add({})).error.remedy).toContain('add its certificate');
    // OpenSSL's name for the system's file.
    expect(await add({ SSL_CERT_FILE: cert })).toMatchObject({ name: 'net' });
    expect(await add({ NODE_EXTRA_CA_CERTS: cert })).toMatchObject({ name: 'net' });
  });

  test('goes through a proxy with a login, whose password no error shows', async () => {
    const { add, cert, host, names } = await secureHub();
    const proxy = await startProxy('ada:right');
    const through = (login: string, env = {}) =>
      add({ SSL_CERT_FILE: cert, https_proxy: proxy.url.replace('http://', `${login}@`), ...env });
    const { error } = await through('ada:mistyped');
    expect(error.remedy).toContain('The proxy wants a login');
    expect(JSON.stringify(error)).not.toContain('mistyped');
    expect(await through('ada:right')).toMatchObject({ name: 'net' });
    expect([[...proxy.targets], [...names]]).toEqual([[host], ['localhost']]);
    expect(await through('ada:mistyped', { no_proxy: 'localhost' })).toMatchObject({ name: 'net' });
  });
});
