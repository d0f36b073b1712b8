// Which of several libraries serves a device.
import fs from 'node:fs';
import path from 'node:path';
import { expect, onTestFinished, test, vi } from 'vitest';
import { versionOfLibrary } from '../../src/main/stages/plugin-version.ts';
import { orSkip } from '../support/available.ts';
import { newFolder } from '../support/folders.ts';
import { openHost } from '../support/host.ts';
import { vendorPlugin } from '../support/vendor-plugins.ts';
import { VIRTUAL_NPU_PROVIDER, virtualNpu, type NpuPlan } from '../support/virtual-npu.ts';
import { catalogLibrary } from '../support/windows-libraries.ts';

/** The virtual NPU's library, as a wheel of that version would hold it. */
function release(version: string, plan?: NpuPlan) {
  const { library } = virtualNpu(plan);
  const folder = newFolder();
  fs.mkdirSync(path.join(folder, `npu-${version}.dist-info`));
  fs.cpSync(path.dirname(library), path.join(folder, 'npu'), { recursive: true });
  return path.join(folder, 'npu', path.basename(library));
}

async function found(flags: object) {
  const { devices, problems } = await (await openHost(flags)).call('devices', {});
  return { plugins: devices.flatMap(({ plugin }) => plugin ?? []), problems };
}

function inCatalog(library: string) {
  const catalog = catalogLibrary([{ name: VIRTUAL_NPU_PROVIDER, library, installed: true }]);
  vi.stubEnv('STAGECOACH_WINDOWS_ML', catalog.library);
  onTestFinished(() => void vi.unstubAllEnvs());
}

test('the newest library that works serves a device', async (context) => {
  await orSkip(context, () => virtualNpu());
  const libraries = [release('2.9.0'), release('3.0', { crash_on_load: true }), release('2.10.0')];
  expect(await found({ provider_library: libraries })).toMatchObject({
    plugins: [{ path: libraries[2], version: '2.10.0' }],
    problems: [{ source: libraries[1] }],
  });
});

test("the owner's library comes before a newer one of Windows'", async (context) => {
  inCatalog(await orSkip(context, () => release('3.0')));
  const own = release('2.0');
  expect((await found({ provider_library: [own] })).plugins).toMatchObject([{ path: own }]);
});

test("Windows' broken library is a problem only while no other works", async (context) => {
  const broken = await orSkip(context, () => release('3.0', { crash_on_load: true }));
  inCatalog(broken);
  expect((await found({})).problems).toMatchObject([{ source: broken }]);
  expect((await found({ provider_library: [release('2.0')] })).problems).toEqual([]);
});

test("Qualcomm's old plugin, which lists devices but opens none, makes way for a newer one", async (context) => {
  const old = await orSkip(context, () => vendorPlugin('qnn-old'));
  const current = await vendorPlugin('qnn');
  const options = [`backend_path=${path.join(path.dirname(current), 'libQnnHtp.so')}`];
  expect(await found({ provider_library: [old, current], provider_option: options })).toMatchObject(
    {
      plugins: [{ path: current, version: '2.7.0' }],
      problems: [{ source: old, message: expect.stringMatching(/can't open it.*ort_version/s) }],
    },
  );
});

test("a DLL's version is read from the file", async (context) => {
  const dll = path.join(newFolder(), 'plugin.DLL');
  fs.copyFileSync(await orSkip(context, () => vendorPlugin('qnn-windows')), dll);
  expect(await versionOfLibrary(dll)).toBe('2.7.0');
  fs.writeFileSync(dll, Buffer.from('VS_VERSION_INFO\0', 'utf16le'));
  expect(await versionOfLibrary(dll)).toBeUndefined();
  expect(await versionOfLibrary(`${dll}.missing.dll`)).toBeUndefined();
});
