import path from 'node:path';
import { Linter } from 'eslint';
import { expect, test } from 'vitest';
import { layerRule } from '../scripts/layer-rule.js';
import { ROOT } from './support/folders.ts';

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
  const config = {
    plugins: { own: { rules: { layers: layerRule } } },
    rules: { 'own/layers': 'error' as const },
  };
  const problems = new Linter({ cwd: ROOT }).verify(code, config, path.join(ROOT, 'src', file));
  expect(problems.map(({ ruleId }) => ruleId)).toEqual(isAllowed ? [] : ['own/layers']);
});
