import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import fs from 'node:fs';
import path from 'node:path';
import { createInterface } from 'node:readline';
import { pathToFileURL } from 'node:url';
import { promisify } from 'node:util';
import { expect, onTestFinished, test } from 'vitest';
import { instructionSet } from '../../src/shared/kernel-library.ts';
import { json } from '../support/cli.ts';
import { newFolder, ROOT, SAMPLE } from '../support/folders.ts';
import { SHORT } from '../support/reference.ts';
import { tinyLlama } from '../support/tiny-llama.ts';

const read = (...parts: string[]) => fs.readFileSync(path.join(...parts), 'utf8');
const README = read(ROOT, 'README.md');
const prefix = newFolder();

const env = {
  // Without what "npm run" has added, which would point into the checkout.
  ...Object.fromEntries(
    Object.entries(process.env).filter(
      ([name]) => !/^(npm_package_|npm_config_(local_|global_)?prefix$|NODE_ENV$)/i.test(name),
    ),
  ),
  PATH: [
    path.join(prefix, 'bin'),
    ...process.env.PATH!.split(path.delimiter).filter((folder) => !folder.startsWith(ROOT)),
  ].join(path.delimiter),
  npm_config_prefix: prefix,
  // npm looks for its global settings under the prefix.
  npm_config_globalconfig: (
    await promisify(execFile)('npm', ['config', 'get', 'globalconfig'])
  ).stdout.trim(),
  npm_config_prefer_offline: 'true',
  STAGECOACH_HOME: newFolder(),
  // onnxruntime-node's install script fails on this value, before it downloads anything.
  ONNXRUNTIME_NODE_INSTALL: 'must-not-run',
};

async function shell(lines: string, cwd: string) {
  return (await promisify(execFile)('sh', ['-ec', lines], { cwd, env })).stdout;
}

/** A repository of the files as they are now, committed or not. */
async function repository() {
  const folder = newFolder();
  const names = await shell('git ls-files -z --cached --others --exclude-standard', ROOT);
  for (const name of names.split('\0')) {
    if (name !== '' && fs.existsSync(path.join(ROOT, name)))
      fs.cpSync(path.join(ROOT, name), path.join(folder, name));
  }
  const author = '-c user.name=test -c user.email=test@localhost -c commit.gpgsign=false';
  await shell(`git init -q; git add .; git ${author} commit -qm Copy`, folder);
  return `git+${pathToFileURL(folder).href}`;
}

test("installed with the README's commands, it runs the sample and serves a chat", async () => {
  const install = /```sh\n([^`]*GIT_URL[^`]*)```/.exec(README)![1];
  expect(read(ROOT, 'docs/install.md')).toContain(install);
  const [fromGit, fromClone] = [newFolder(), newFolder()];
  await shell(install.replace('GIT_URL', `'${await repository()}'`), fromGit);

  // Both sources give the same files, so one installation tests both.
  await shell(`npm pack --pack-destination '${fromClone}'`, ROOT);
  const filesIn = (folder: string) =>
    shell('tar xzf *.tgz; find package -type f | sort | xargs sha256sum', folder);
  expect(await filesIn(fromClone)).toEqual(await filesIn(fromGit));
  const command = (await shell('command -v stagecoach', fromGit)).trim();
  expect(fs.realpathSync(command)).toContain(prefix);
  const kernelsIn = (root: string) => fs.readdirSync(path.join(root, 'resources/kernels')).sort();
  expect(kernelsIn(path.join(fromGit, 'package'))).toEqual(kernelsIn(ROOT));
  const { kernels } = JSON.parse(await shell('stagecoach devices --json', fromGit));
  expect(kernels).toEqual({ name: instructionSet(), reason: null });

  const [work, expected] = [newFolder(), newFolder()];
  await shell(/^stagecoach run .*$/m.exec(README)![0], work);
  const picture = path.join(SAMPLE, 'picture.npy');
  const { outputs } = await json(
    newFolder(),
    'run',
    SAMPLE,
    '--input',
    picture,
    '--output',
    expected,
  );
  const made = path.join(work, 'edges', path.basename(outputs[0].file));
  expect(fs.readFileSync(made)).toEqual(fs.readFileSync(outputs[0].file));

  await shell(`stagecoach add '${tinyLlama()}' --quantize none`, work);
  const server = spawn(command, ['serve', '--json', '--port', '0'], { cwd: work, env });
  const exited = once(server, 'exit');
  onTestFinished(async () => void (server.kill(), await exited));
  const [line] = await Promise.race([once(createInterface(server.stdout), 'line'), exited]);
  const { url } = JSON.parse(line);
  const chat = async (body: object) => {
    const request = { method: 'POST', body: JSON.stringify({ temperature: 0, ...body }) };
    return (await (await fetch(`${url}/v1/chat/completions`, request)).json()).choices[0];
  };
  expect(
    await chat({ input_ids: SHORT.prompt_ids, max_tokens: 24, ignore_eos: true }),
  ).toMatchObject({ output_ids: SHORT.output_ids });
  // The template, the tokenizer and the grammar each need packages of their own.
  expect(
    await chat({ messages: [{ role: 'user', content: 'Well?' }], regex: 'yes|no' }),
  ).toMatchObject({ message: { role: 'assistant', content: expect.stringMatching(/^(yes|no)$/) } });
  expect(await (await fetch(url)).text()).toContain('<title>Stagecoach</title>');
});
