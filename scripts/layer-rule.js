// The ESLint rules that keep the structure of docs/architecture.md: imports point down the layers,
// never form a circle, and never load ONNX Runtime outside a worker.
import fs from 'node:fs';
import path from 'node:path';

const SOURCE = path.resolve(import.meta.dirname, '../src');

const ROWS = [
  'main/desktop',
  'main/cli',
  'main/api',
  'main/host',
  'main/batches',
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

const GPL_LIBRARY = /^(@audio\/decode-aac|@echogarden\/espeak-ng-emscripten)/;
const GPL_PROGRAMS = path.join(SOURCE, 'main/programs/gpl');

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
  if (GPL_LIBRARY.test(specifier) && path.dirname(file) !== GPL_PROGRAMS)
    return `${specifier} is under the GPL, and may run only in a program of its own.`;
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

const IMPORT =
  /^(?:import|export) (type )?(?:[\w\s{},*]* from )?'(\.[^']+)'|\bimport\(\s*'(\.[^']+)'/gm;

/** @type {Map<string, { changedMs: number, imports: { file: string, isType: boolean }[] }>} */
const known = new Map();

/**
 * The files that a file imports. A pattern finds them, which is far cheaper than parsing.
 * @param {string} file
 */
function importsOf(file) {
  const changedMs = fs.statSync(file, { throwIfNoEntry: false })?.mtimeMs;
  if (changedMs === undefined) return [];
  const entry = known.get(file);
  if (entry?.changedMs === changedMs) return entry.imports;
  const imports = [...fs.readFileSync(file, 'utf8').matchAll(IMPORT)].map((match) => ({
    file: path.resolve(path.dirname(file), match[2] ?? match[3] ?? ''),
    isType: match[1] !== undefined,
  }));
  known.set(file, { changedMs, imports });
  return imports;
}

/**
 * The shortest chain of imports from a file to one that `isGoal` accepts, as text.
 * @param {string} start
 * @param {(file: string) => boolean} isGoal
 * @param {{ withTypes: boolean, seen?: Set<string> }} options `seen` has files that lead nowhere.
 */
function chainOf(start, isGoal, { withTypes, seen = new Set() }) {
  const chains = seen.has(start) ? [] : [[start]];
  seen.add(start);
  for (const chain of chains) {
    const last = chain.at(-1) ?? start;
    if (isGoal(last)) return chain.map((file) => path.relative(SOURCE, file)).join(' → ');
    for (const { file, isType } of importsOf(last)) {
      if (seen.has(file) || (isType && !withTypes)) continue;
      seen.add(file);
      chains.push([...chain, file]);
    }
  }
  return undefined;
}

/**
 * A rule that checks each import of a file.
 * @param {(file: string) => (specifier: string, isType: boolean) => string | undefined} checkerFor
 * @returns {import('eslint').Rule.RuleModule}
 */
function importRule(checkerFor) {
  return {
    meta: { type: 'problem', schema: [] },
    create(context) {
      const violation = checkerFor(context.filename);
      /** @param {{ source?: import('estree').Node | null, importKind?: string, exportKind?: string }} node */
      function check({ source, importKind, exportKind }) {
        if (source?.type !== 'Literal' || typeof source.value !== 'string') return;
        const message = violation(source.value, (importKind ?? exportKind) === 'type');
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
}

const layers = importRule((file) => (specifier) => layerViolation(file, specifier));

/** Type imports count too: a reader has to follow them as much as any other. */
const noCircles = importRule((file) => {
  const seen = new Set();
  return (specifier) => {
    if (!specifier.startsWith('.')) return undefined;
    const imported = path.resolve(path.dirname(file), specifier);
    const chain = chainOf(imported, (other) => other === file, { withTypes: true, seen });
    return chain && `This import leads back to this file: ${chain}.`;
  };
});

const RUNTIME = path.join(SOURCE, 'worker', 'runtime', path.sep);
/** The command that serves one stage imports this, and its process then is a worker. */
const WORKER_COMMAND = { row: 'main/cli', entry: path.join(SOURCE, 'worker', 'serve.ts') };

/** The host may use a worker's plain classes. It must not load the runtime, whose crash would end it. */
const noRuntime = importRule((file) => (specifier, isType) => {
  const imported = path.resolve(path.dirname(file), specifier);
  if (isType || rowOf(file) === 'worker' || rowOf(imported) !== 'worker') return undefined;
  if (rowOf(file) === WORKER_COMMAND.row && imported === WORKER_COMMAND.entry) return undefined;
  const chain = chainOf(imported, (other) => other.startsWith(RUNTIME), { withTypes: false });
  return chain && `Only a worker may load the runtime: ${chain}.`;
});

const KIND = '/^(language|graph|stage_graph)$/';
const KIND_TESTS = [
  // Any reading of `manifest.kind`, except to copy it into a field of a reply.
  ':not(Property) > MemberExpression[property.name=kind]:matches([object.name=manifest], [object.property.name=manifest])',
  // A comparison with one of the kinds, whatever the variable is called.
  `BinaryExpression[right.value=${KIND}]:matches([left.name=kind], [left.property.name=kind], [left.expression.property.name=kind])`,
  `SwitchStatement:matches([discriminant.name=kind], [discriminant.property.name=kind]):has(> SwitchCase[test.value=${KIND}])`,
];

/** @type {import('eslint').Rule.RuleModule} */
const noModelKind = {
  meta: { type: 'problem', schema: [] },
  create(context) {
    const row = rowOf(context.filename);
    if (!row?.startsWith('main/') || row === 'main/models' || row === 'main/tasks') return {};
    const message =
      "Only models/ and tasks/ may ask a model's kind. Read what its manifest declares.";
    const lines = new Set();
    /** @param {import('eslint').Rule.Node} node */
    function report(node) {
      if (!lines.has(node.loc?.start.line)) context.report({ node, message });
      lines.add(node.loc?.start.line);
    }
    return Object.fromEntries(KIND_TESTS.map((selector) => [selector, report]));
  },
};

export const structureRules = {
  layers,
  'no-circles': noCircles,
  'no-runtime': noRuntime,
  'no-model-kind': noModelKind,
};
