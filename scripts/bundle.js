// Replaces the entry files of the programs that stay in memory, as tsc wrote them, with bundles.
// Node spends time and memory on each file that it loads, and a host has hundreds.
// Plain JavaScript, because ready.js runs it.
import fs from 'node:fs';
import { isBuiltin } from 'node:module';
import path from 'node:path';
import { build } from 'rolldown';
import { parseSync, Visitor } from 'rolldown/utils';

const ROOT = path.resolve(import.meta.dirname, '..');
const [SOURCE, DIST] = [path.join(ROOT, 'src'), path.join(ROOT, 'dist')];
const PROGRAMS = ['main/cli/main', 'main/tasks/text/main', 'worker/main'];

/** These stay in node_modules. */
const EXTERNAL = [
  // They look for their native code or WebAssembly beside their own files.
  ...['koffi', 'tokenizers', 'fs-native-extensions', 'sodium-native', '@bokuweb/zstd-wasm'],
  ...['hyperdht', 'electron'],
  // Few hosts ever load these.
  ...['undici', '@huggingface/hub', '@fastify/swagger', 'tar'],
  // Fastify has these ready for what we don't use, and a bundle would hold their text in memory.
  ...['@fastify/ajv-compiler', '@fastify/fast-json-stringify-compiler', 'light-my-request'],
];

/**
 * Has `import.meta.url` and `dirname` name the place that a module has under dist/ without bundling.
 * @param {string} folder Where the bundle lies.
 * @returns {import('rolldown').Plugin}
 */
function keepPlaces(folder) {
  return {
    name: 'keep-places',
    transform: {
      filter: { id: { exclude: /node_modules/ }, code: 'import.meta.' },
      handler(code, id) {
        const file = path.join(DIST, path.relative(SOURCE, id)).replace(/\.ts$/, '.js');
        const place = path.relative(folder, file).replaceAll(path.sep, '/');
        return code
          .replaceAll('import.meta.url', `new URL('${place}', import.meta.url).href`)
          .replaceAll(
            'import.meta.dirname',
            `(import.meta.dirname + '/${path.posix.dirname(place)}')`,
          );
      },
    },
  };
}

const REQUIRED = '\0required:';

/**
 * Loads what is not bundled with `require`. An import would have Node scan a CommonJS file for its
 * exports, and load all that one of its own modules offers.
 * @type {import('rolldown').Plugin}
 */
const requireExternals = {
  name: 'require-externals',
  resolveId: {
    filter: { id: /^[^./]/ },
    handler(id, _importer, { kind }) {
      // The bundle makes its own `require` with node:module.
      if (id === 'node:module' || !(isBuiltin(id) || EXTERNAL.includes(id))) return null;
      return kind === 'import-statement' ? REQUIRED + id : { id, external: true };
    },
  },
  load: {
    filter: { id: new RegExp(`^${REQUIRED}`) },
    handler: (id) => `module.exports = require('${id.slice(REQUIRED.length)}');`,
  },
};

/**
 * Node 20 makes a new hidden class each time that `{ ...a, b }` runs. Those fill the old heap, and the code that
 * reads such objects never stays compiled. `{ ...null, ...a, b }` means the same, and keeps one class.
 * @type {import('rolldown').Plugin}
 */
const steadySpreads = {
  name: 'steady-spreads',
  generateBundle(_options, bundle) {
    for (const chunk of Object.values(bundle)) {
      if (chunk.type !== 'chunk') continue;
      const starts = [0];
      new Visitor({
        ObjectExpression({ properties: [first, second] }) {
          if (second && first?.type === 'SpreadElement') starts.push(first.start);
        },
      }).visit(parseSync(chunk.fileName, chunk.code).program);
      const pieces = starts.map((start, index) => chunk.code.slice(start, starts[index + 1]));
      chunk.code = pieces.join('...null, ');
    }
  },
};

/** The folders of the packages whose code is in a bundle. */
const bundled = new Set();

for (const program of PROGRAMS) {
  const folder = path.join(DIST, path.dirname(program));
  for (const name of fs.readdirSync(folder))
    if (name.endsWith('.chunk.js')) fs.rmSync(path.join(folder, name));
  const { output } = await build({
    input: path.join(SOURCE, `${program}.ts`),
    platform: 'node',
    plugins: [keepPlaces(folder), requireExternals, steadySpreads],
    logLevel: 'warn',
    // Names and lines stay, so that a stack in a log can be read.
    output: {
      dir: folder,
      chunkFileNames: '[name]-[hash].chunk.js',
      comments: false,
      charset: 'ascii',
    },
  });
  for (const id of output.flatMap((chunk) => ('moduleIds' in chunk ? chunk.moduleIds : [])))
    bundled.add(/^.*node_modules[\\/](?:@[^\\/]+[\\/])?[^\\/]+/.exec(id)?.[0]);
}

// Bundles have no comments, so the licences of the code in them go into a file beside them.
const licences = [...bundled].filter(Boolean).map((folder) => {
  const read = (/** @type {string} */ file) => fs.readFileSync(path.join(folder, file), 'utf8');
  const { name, version, license } = JSON.parse(read('package.json'));
  const files = fs.readdirSync(folder).filter((file) => /^(licen[cs]e|notice)(\.|$)/i.test(file));
  return [`${name} ${version} (${license})`, ...files.map(read)].join('\n\n');
});
fs.writeFileSync(path.join(DIST, 'BUNDLED-LICENCES.txt'), licences.sort().join('\n\n----\n\n'));
