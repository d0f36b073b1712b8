// What adding a source would come to, as far as its configs and headers tell. It writes nothing.
import { asStagecoachError, type ErrorBody } from '../../../../shared/errors.ts';
import { architectureOf } from '../../families/architecture.ts';
import { weightFilesOf } from '../checkpoint-weights.ts';
import { Chooser, type Choice } from '../choose.ts';
import { besideFile, type ModelFiles } from '../model-files.ts';
import { nameFor } from '../naming.ts';
import { readSafetensorsHeader } from '../safetensors.ts';
import { fingerprintOf, openInPlace } from '../source.ts';

export interface Preview {
  readonly name?: string;
  readonly fingerprint?: string;
  readonly problem?: ErrorBody;
  readonly notes?: readonly string[];
}

export async function previewOf(location: string): Promise<Preview> {
  try {
    const source = openInPlace(location);
    const choice = await new Chooser(source, {}).choose();
    await check(source.files, choice);
    return {
      name: source.name ?? (await nameFor(source, choice)),
      fingerprint: await fingerprintOf(source.files, choice.file),
      notes: source.notes,
    };
  } catch (thrown) {
    const error = asStagecoachError(thrown);
    // The import puts such a question to the owner.
    return error.code === 'choice_needed' ? {} : { problem: error.toBody() };
  }
}

async function check(files: ModelFiles, { kind, file }: Choice): Promise<void> {
  if (kind === 'onnx') await files.open(file);
  if (kind !== 'checkpoint') return;
  const near = (name: string): string => files.near(file, name) ?? besideFile(file, name);
  architectureOf(await files.json(near('config.json')));
  await files.open(near('tokenizer.json'));
  for (const name of await weightFilesOf(files, file))
    await readSafetensorsHeader(await files.open(name), name);
}
