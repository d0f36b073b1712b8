import path from 'node:path';
import { Linter } from 'eslint';
import { expect, test } from 'vitest';
import tseslint from 'typescript-eslint';
import { structureRules } from '../scripts/layer-rule.js';
import { folderWith, ROOT } from './support/folders.ts';

/** What one rule says of some code, as if that were the text of a file in `folder`. */
function complaints(rule: string, file: string, code: string, folder = path.join(ROOT, 'src')) {
  const config = {
    files: ['**/*.{js,ts}'],
    languageOptions: { parser: tseslint.parser },
    plugins: { own: { rules: structureRules } },
    rules: { [`own/${rule}`]: 'error' as const },
  };
  const problems = new Linter({ cwd: folder }).verify(code, config, path.join(folder, file));
  expect(problems.filter(({ ruleId }) => ruleId !== `own/${rule}`)).toEqual([]);
  return problems.map(({ message }) => message);
}

test.each([
  ['main/placement/a.js', "import '../stages/stage.ts'", true],
  ['main/cli/a.js', "import('../../worker/serve.ts')", true],
  ['renderer/a.js', "import '../shared/bridge.ts'", true],
  ['main/desktop/a.js', "import 'electron'", true],
  ['main/stages/a.js', "import '../placement/plan.ts'", false],
  ['main/models/a.js', "export * from '../host.ts'", false],
  ['worker/a.js', "import('../main/models/store.ts')", false],
  ['renderer/a.js', "import '../worker/serve.ts'", false],
  ['shared/a.js', "import '../main/home/home.ts'", false],
  ['main/api/a.js', "import 'electron'", false],
  ['main/placement/a.js', "import 'protomux'", false],
  ['main/stages/a.js', "import 'onnxruntime-node'", false],
])('in %s, %s is allowed: %s', (file, code, isAllowed) => {
  expect(complaints('layers', file, code)).toHaveLength(isAllowed ? 0 : 1);
});

test.each([
  ["import { a } from './a.ts';", true],
  ["import type {\n  A,\n} from './a.ts';", true],
  ["export * from './a.ts';", true],
  ["const a = await import('./a.ts');", true],
  ["import './d.ts';", false],
])('a imports b, and b imports c; with %j in c, that is a circle: %s', (code, isCircle) => {
  const files = {
    'a.ts': '',
    'b.ts': "import './c.ts';\nimport './d.ts';",
    'c.ts': code,
    'd.ts': '',
  };
  const found = complaints(
    'no-circles',
    'a.ts',
    "import './d.ts';\nimport './b.ts';",
    folderWith(files),
  );
  expect(found).toEqual(isCircle ? [expect.stringMatching(/b\.ts → .*c\.ts → .*a\.ts/)] : []);
});

test.each([
  ['main/stages/a.ts', "import { Decoder } from '../../worker/decoder.ts'", true],
  ['main/stages/a.ts', "import type { Held } from '../../worker/runtime/session.ts'", true],
  ['main/cli/a.ts', "import('../../worker/serve.ts')", true],
  ['worker/a.ts', "import './runtime/session.ts'", true],
  ['main/stages/a.ts', "import { Session } from '../../worker/runtime/session.ts'", false],
  ['main/stages/a.ts', "import '../../worker/serve.ts'", false],
])('in %s, %s keeps the runtime out of the host: %s', (file, code, isAllowed) => {
  expect(complaints('no-runtime', file, code)).toHaveLength(isAllowed ? 0 : 1);
});

test.each([
  ['main/models/a.ts', "manifest.kind === 'language'", true],
  ['main/tasks/a.ts', "manifest.kind === 'graph'", true],
  ['main/api/a.ts', 'const entry = { kind: manifest.kind }', true],
  ['main/engine/a.ts', "state.kind === 'recurrent'", true],
  ['main/api/a.ts', "model.manifest.kind === 'language'", false],
  ['main/host.ts', "known?.kind !== 'graph'", false],
  ['main/stages/a.ts', "const { kind } = manifest; kind === 'stage_graph'", false],
  ['main/stages/a.ts', "switch (known.kind) { case 'graph': }", false],
  ['main/stages/a.ts', 'TOLERANCES[manifest.kind]', false],
])("in %s, %s leaves a model's kind alone: %s", (file, code, isAllowed) => {
  expect(complaints('no-model-kind', file, code)).toHaveLength(isAllowed ? 0 : 1);
});
