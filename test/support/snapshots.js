// A preload that copies SNAPSHOT_HOME into a new folder in SNAPSHOT_FOLDER before each change to it,
// and halfway through each write. Each copy is what a kill at that moment would leave, so one run
// yields them all. Changes are made synchronously here, so that none is under way during a copy.
import fs from 'node:fs';
import path from 'node:path';

const { SNAPSHOT_HOME: home, SNAPSHOT_FOLDER: folder } = process.env;
const real = { ...fs, promises: { ...fs.promises } };
const isInHome = (file) => typeof file === 'string' && file.startsWith(home + path.sep);

function copy(from, to) {
  real.mkdirSync(to);
  for (const entry of real.readdirSync(from, { withFileTypes: true })) {
    const paths = [from, to].map((parent) => path.join(parent, entry.name));
    if (entry.isDirectory()) copy(...paths);
    else if (entry.name !== 'reserve') real.copyFileSync(...paths);
  }
}

function snapshot() {
  copy(home, path.join(folder, String(process.hrtime.bigint()).padStart(24, '0')));
}

function remove(file, options) {
  const stats = real.statSync(file, { throwIfNoEntry: false });
  if (stats?.isDirectory() && options?.recursive)
    for (const name of real.readdirSync(file).sort()) remove(path.join(file, name), options);
  if (stats) snapshot();
  real.rmSync(file, options);
}

function rename(from, to) {
  snapshot();
  real.renameSync(from, to);
}

function writeFile(file, data, options) {
  snapshot();
  real.writeFileSync(file, data.slice(0, data.length >> 1), options);
  snapshot();
  real.writeFileSync(file, data, options);
}

for (const [name, change] of Object.entries({ rm: remove, rename, writeFile })) {
  fs[`${name}Sync`] = (file, ...rest) =>
    (isInHome(file) ? change : real[`${name}Sync`])(file, ...rest);
  fs.promises[name] = async (file, ...rest) =>
    (isInHome(file) ? change : real.promises[name])(file, ...rest);
}

fs.promises.open = async (file, ...rest) => {
  const handle = await real.promises.open(file, ...rest);
  if (!isInHome(file)) return handle;
  const write = async (bytes, offset = 0, length = bytes.length, position = null) => {
    const half = length >> 1;
    real.writeSync(handle.fd, bytes, offset, half, position);
    snapshot();
    const next = position === null ? null : position + half;
    real.writeSync(handle.fd, bytes, offset + half, length - half, next);
    return { bytesWritten: length };
  };
  return Object.assign(handle, { write, writeFile: write });
};
