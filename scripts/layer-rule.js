// The ESLint rule that keeps imports pointing down the layers of docs/architecture.md.
import path from 'node:path';

const SOURCE = path.resolve(import.meta.dirname, '../src');

const ROWS = [
  'main/desktop',
  'main/cli',
  'main/api',
  'main/host',
  'main/tasks',
  'main/engine',
  'main/placement',
  'main/network',
  'main/stages',
  'main/machine',
  'main/models',
  'main/home',
  'main/programs',
  'worker',
  'renderer',
  'shared',
];

/** Rows that run in a process of their own and may import only `shared`. */
const SEALED = ['worker', 'renderer'];

/** Libraries that one row alone may import. */
const OWNERS = [
  { library: /^electron$/, row: 'main/desktop' },
  { library: /^(@hyperswarm\/|hyperswarm$|hyperdht$|protomux$)/, row: 'main/network' },
  { library: /^onnxruntime-/, row: 'worker' },
];

/** @param {string} file */
function rowOf(file) {
  const relative = path.relative(SOURCE, file).replaceAll(path.sep, '/');
  return ROWS.find((row) => relative.startsWith(`${row}/`) || relative === `${row}.ts`);
}

/**
 * @param {string} file
 * @param {string} specifier
 * @returns {string | undefined} What is wrong with the import, if anything.
 */
function layerViolation(file, specifier) {
  const from = rowOf(file);
  if (from === undefined) return 'This file is in no layer.';
  if (!specifier.startsWith('.')) {
    const owner = OWNERS.find(({ library }) => library.test(specifier));
    return owner && owner.row !== from ? `Only ${owner.row} may import ${specifier}.` : undefined;
  }
  const to = rowOf(path.resolve(path.dirname(file), specifier));
  if (to === from || to === 'shared') return undefined;
  const pointsDown = to !== undefined && ROWS.indexOf(to) > ROWS.indexOf(from);
  if (pointsDown && !SEALED.includes(from) && to !== 'renderer') return undefined;
  return `${from} may not import ${to ?? specifier}.`;
}

/** @type {import('eslint').Rule.RuleModule} */
export const layerRule = {
  meta: { type: 'problem', schema: [] },
  create(context) {
    /** @param {{ source?: import('estree').Node | null }} node */
    function check({ source }) {
      if (source?.type !== 'Literal' || typeof source.value !== 'string') return;
      const message = layerViolation(context.filename, source.value);
      if (message) context.report({ node: source, message });
    }
    return {
      ImportDeclaration: check,
      ImportExpression: check,
      ExportAllDeclaration: check,
      ExportNamedDeclaration: check,
    };
  },
};
