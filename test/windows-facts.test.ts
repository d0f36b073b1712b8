import path from 'node:path';
import { expect, test } from 'vitest';
import { GIB } from '../src/shared/sizes.ts';
import { adapterFacts } from '../src/worker/windows/adapters.ts';
import { listCatalog } from '../src/worker/windows/catalog.ts';
import { deviceMemoryBytes } from '../src/worker/windows/device-memory.ts';
import { installedProviderLibraries, providerLibrariesIn } from '../src/worker/windows/packages.ts';

test("each vendor's plugins are listed, newest first, from Microsoft's packages for this processor", () => {
  const intel = 'onnxruntime_providers_openvino_plugin.dll';
  const amd = 'onnxruntime_vitisai_ep.dll';
  const packages = {
    'WindowsWorkload.EP.Intel.OpenVINO.1.8_1.8.9.0_x64__8wekyb3d8bbwe': intel,
    'MicrosoftCorporationII.WinML.Intel.OpenVINO.EP.1.8_1.8.79.0_x64__8wekyb3d8bbwe': intel,
    'Stranger.OpenVINO.EP.9_9.0.0.0_x64__0123456789abc': intel,
    'WindowsWorkload.EP.AMD.VitisAI.Framework.1.8_1.8.80.0_x64__8wekyb3d8bbwe': amd,
    'Microsoft.WinML.AMD.NPU.EP.2_0.0.68.0_x64__8wekyb3d8bbwe': amd,
    'Microsoft.WinML.AMD.NPU.EP.2_0.0.99.0_x64__8wekyb3d8bbwe': 'onnxruntime_providers_ryzenai.dll',
    'Microsoft.WinML.Qualcomm.QNN.EP.2_2.1.0.0_arm64__8wekyb3d8bbwe':
      'onnxruntime_providers_qnn.dll',
  };
  const files = Object.entries(packages).map(([name, file]) =>
    path.join('apps', name, 'ExecutionProvider', file),
  );
  const listing = Object.keys(packages).map((name) => `${name}|${path.join('apps', name)}`);
  const pick = (architecture) =>
    providerLibrariesIn([...listing, 'noise', ''].join('\n'), architecture, (file) =>
      files.includes(file),
    );
  expect(pick('x64')).toEqual([
    { name: 'OpenVINOExecutionProvider', version: '1.8.79.0', library_path: files[1] },
    { name: 'OpenVINOExecutionProvider', version: '1.8.9.0', library_path: files[0] },
    { name: 'VitisAIExecutionProvider', version: '0.0.68.0', library_path: files[4] },
    { name: 'VitisAIExecutionProvider', version: '1.8.80.0', library_path: files[3] },
  ]);
  expect(pick('arm64').map(({ name }) => name)).toEqual(['QNNExecutionProvider']);
});

test.for([
  ['a discrete GPU', { Discrete: '1', DxgiVideoMemory: '8192 MB' }, 8 * GIB],
  ['an integrated GPU with RAM set aside', { Discrete: '0', DxgiVideoMemory: '4096 MB' }, null],
  ['a GPU of unknown kind', { DxgiVideoMemory: '4096 MB' }, null],
  ['an NPU that is not called integrated', { Discrete: '1' }, null],
])('only a discrete GPU has memory of its own: %s', ([, metadata, bytes]) => {
  expect(adapterFacts({ ...metadata, LUID: '54197' }, null)).toEqual({
    adapter_id: '54197',
    own_memory_bytes: bytes,
    shared_memory: bytes === null,
    driver: null,
  });
});

test.skipIf(process.platform === 'win32')('other systems have none of it', async () => {
  expect(listCatalog()).toEqual([]);
  expect(await installedProviderLibraries()).toEqual([]);
  expect(deviceMemoryBytes()).toBeNull();
});
