import fs from 'node:fs';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { installProvider } from '../../src/main/stages/probe.ts';
import { WORKER_WAITS } from '../../src/main/stages/worker.ts';
import { adapterFacts } from '../../src/worker/windows/adapters.ts';
import { ensureReady, listCatalog, readyInstalled } from '../../src/worker/windows/catalog.ts';
import { openMeter } from '../../src/worker/windows/device-memory.ts';
import { dependOnPackageOf, packageFolders } from '../../src/worker/windows/packages.ts';
import { openLibrary } from '../../src/worker/windows/system-library.ts';
import { orSkip } from '../support/available.ts';
import { catalogLibrary, systemLibrary } from '../support/windows-libraries.ts';

const QNN = { name: 'QNNExecutionProvider', library: 'C:\\Программы\\q n n.dll', version: '2.1.0' };
const INTEL = { name: 'OpenVINOExecutionProvider', library: 'C:\\intel.dll', installed: true };

describe('the Windows ML catalog', () => {
  test('installs a provider with progress from its own thread', async (context) => {
    const { library, events } = await orSkip(context, () => catalogLibrary([INTEL, QNN]));
    expect(listCatalog(library)).toEqual([
      { name: INTEL.name, version: '1.0.0', installed: true, library_path: null },
      { name: QNN.name, version: null, installed: false, library_path: null },
    ]);
    const progress: number[] = [];
    const path = await ensureReady(QNN.name, (done) => progress.push(done), undefined, library);
    expect(path).toBe(QNN.library);
    expect(progress).toEqual([0.25, 0.5, 0.75, 1]);
    expect(listCatalog(library)[1]).toEqual({
      name: QNN.name,
      version: '2.1.0',
      installed: true,
      library_path: QNN.library,
    });
    expect(await readyInstalled(QNN.name, library)).toBe(QNN.library);
    expect(events()).toEqual([`download ${QNN.name}`, `close ${QNN.name}`]);
  });

  test('readies what is installed, and downloads nothing for that', async (context) => {
    const { library, downloads } = await orSkip(context, () => catalogLibrary([INTEL, QNN]));
    expect(await readyInstalled(INTEL.name, library)).toBe(INTEL.library);
    await expect(readyInstalled(QNN.name, library)).rejects.toThrow('not installed');
    await expect(readyInstalled('Other', library)).rejects.toMatchObject({
      code: 'not_found',
      remedy: `Use one of: ${INTEL.name}, ${QNN.name}.`,
    });
    expect(downloads()).toBe(0);
  });

  test("reports a failed download with Windows' code", async (context) => {
    const failing = { ...QNN, failure: 0x80072ee7 };
    const { library, events } = await orSkip(context, () => catalogLibrary([failing]));
    await expect(ensureReady(QNN.name, vi.fn(), undefined, library)).rejects.toMatchObject({
      code: 'download_failed',
      message: expect.stringContaining('0x80072EE7'),
    });
    expect(listCatalog(library)[0].installed).toBe(false);
    expect(events().at(-1)).toBe(`close ${QNN.name}`);
  });

  test('cancels a download', async (context) => {
    const slow = { ...QNN, stepMs: 60_000 };
    const { library, events } = await orSkip(context, () => catalogLibrary([slow]));
    const controller = new AbortController();
    const installing = ensureReady(QNN.name, () => controller.abort(), controller.signal, library);
    await expect(installing).rejects.toMatchObject({ name: 'AbortError' });
    const expected = ['download', 'cancel', 'close'].map((event) => `${event} ${QNN.name}`);
    await expect.poll(events, { timeout: 30_000 }).toEqual(expected);
    expect(listCatalog(library)[0].installed).toBe(false);
  });

  test('cancels it in a worker too, which has one thread for all native calls', async (context) => {
    const slow = { ...QNN, stepMs: 60_000 };
    const { library, events } = await orSkip(context, () => catalogLibrary([slow]));
    vi.stubEnv('STAGECOACH_WINDOWS_ML', library);
    onTestFinished(() => void vi.unstubAllEnvs());
    const controller = new AbortController();
    const installing = installProvider(
      { name: QNN.name },
      WORKER_WAITS,
      controller.signal,
      (fraction) => {
        if (fraction > 0) controller.abort();
      },
    );
    await expect(installing).rejects.toMatchObject({ name: 'AbortError' });
    expect(events()).toContain(`cancel ${QNN.name}`);
  });

  test('is empty without its functions, and an error if it does not open', async (context) => {
    const { library } = await orSkip(context, () => catalogLibrary([QNN]));
    expect(listCatalog(`${library}.missing`)).toEqual([]);
    expect(listCatalog(systemLibrary())).toEqual([]);
    fs.rmSync(`${library}.providers`);
    expect(() => listCatalog(library)).toThrow('error 0x80040154');
  });
});

describe("Windows' own libraries", () => {
  test("the counters give one process's valid values, anew at each reading", async (context) => {
    const read = openMeter(await orSkip(context, systemLibrary), 12);
    expect([read(), read()]).toEqual([5_000_000_302, 5_000_000_304]);
  });

  test("DXCore gives an adapter's driver, and its objects are released", async (context) => {
    const library = await orSkip(context, systemLibrary);
    expect(adapterFacts({ LUID: String(2 * 2 ** 32 + 5) }, library).driver).toBe('32.0.101.6790');
    expect(adapterFacts({ LUID: '5' }, library).driver).toBeNull();
    expect(openLibrary(library)('int OpenReferences()')()).toBe(0);
  });

  test('packages are found by family, and joined by the path of a file', async (context) => {
    const library = await orSkip(context, systemLibrary);
    const folders = packageFolders('Runtime_8wekyb3d8bbwe', library);
    expect(folders).toEqual([
      `C:\\Runtime_2.10.0.0_${process.arch}__8wekyb3d8bbwe`,
      `C:\\Runtime_2.9.0.0_${process.arch}__8wekyb3d8bbwe`,
    ]);
    expect(packageFolders('Other_8wekyb3d8bbwe', library)).toEqual([]);
    dependOnPackageOf('C:\\Vendor\\plugin.dll', library);
    dependOnPackageOf(`${folders[0]}\\ExecutionProvider\\plugin.dll`, library);
    expect(openLibrary(library)('int AddedDependencies()')()).toBe(1);
  });
});
