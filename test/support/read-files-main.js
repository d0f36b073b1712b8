// READER FILE: reads a file with the built code, and prints the error that this ends in.
import fs from 'node:fs';
import path from 'node:path';
import { Home } from '../../dist/main/home/home.js';
import { readSettings } from '../../dist/main/home/settings-file.js';
import { decodeModel } from '../../dist/main/models/serialization.js';
import { parseManifest } from '../../dist/main/models/manifest.js';
import { readTensorFile } from '../../dist/main/models/tensor-files.js';
import { asStagecoachError } from '../../dist/shared/errors.js';

const READERS = {
  graph: (file) => decodeModel(fs.readFileSync(file)),
  manifest: (file) => parseManifest('m', fs.readFileSync(file)),
  settings: (file) => readSettings(new Home(path.dirname(file))),
  tensors: (file) => readTensorFile(file, {}),
};

const [reader, file] = process.argv.slice(2);
try {
  await READERS[reader](file);
  console.log('{}');
} catch (error) {
  console.log(JSON.stringify(asStagecoachError(error).toBody()));
}
