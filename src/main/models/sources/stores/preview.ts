// What adding a source would come to, as far as its configs and headers tell. It writes nothing.
import { z } from 'zod';
import { asStagecoachError, type ErrorBody } from '../../../../shared/errors.ts';
import { architectureOf } from '../../families/architecture.ts';
import { weightFilesOf } from '../checkpoint-weights.ts';
import type { Choice } from '../choices.ts';
import { Chooser } from '../choose.ts';
import { requiredValue } from '../gguf/metadata.ts';
import type { GgufModel } from '../gguf/model.ts';
import { readGgufLora } from '../lora/gguf.ts';
import { readPeft } from '../lora/peft.ts';
import { besideFile, type ModelFiles } from '../model-files.ts';
import { nameFor, nameOfLocation } from '../naming.ts';
import { readSafetensorsHeader } from '../safetensors.ts';
import { fingerprintOf, openInPlace } from '../source.ts';
import { statelessArchitectureNear } from '../stateless-checkpoint.ts';
import { isWhisper } from '../whisper.ts';

export interface Preview {
  readonly name?: string;
  readonly fingerprint?: string;
  readonly problem?: ErrorBody;
  readonly notes?: readonly string[];
}

const NO_TEMPLATE = 'Its file has no chat template, so it can continue a text, but not chat.';

export async function previewOf(location: string, hasBase = false): Promise<Preview> {
  try {
    const source = openInPlace(location, hasBase);
    const choice = await new Chooser(source, {}).choose();
    const notes = [...(source.notes ?? []), ...(await check(source.files, choice, hasBase))];
    if (source.isBase) return await previewOf(location, true);
    const named = choice.kind === 'adapter' && choice.header && { gguf: { header: choice.header } };
    return {
      name: source.name ?? (await nameFor(source, { ...choice, ...named })),
      fingerprint: await fingerprintOf(source.files, choice.file),
      notes,
    };
  } catch (thrown) {
    const error = asStagecoachError(thrown);
    // The import puts such a question to the owner.
    return error.code === 'choice_needed' ? {} : { problem: error.toBody() };
  }
}

/** Throws what the import would. Resolves with what the owner should know beforehand. */
async function check(files: ModelFiles, choice: Choice, hasBase: boolean): Promise<string[]> {
  const { file } = choice;
  switch (choice.kind) {
    // The choice has checked its headers already.
    case 'gguf':
      return hasTemplate(choice.gguf) ? [] : [NO_TEMPLATE];
    case 'adapter': {
      const { header } = choice;
      const lora = await (header ? readGgufLora(files, header) : readPeft(files, file));
      const base = nameOfLocation(lora.trainedOn ?? '') ?? 'another model';
      return hasBase ? [] : [`It is an adapter for ${base}, which must be added too.`];
    }
    case 'checkpoint':
      await checkCheckpoint(files, file);
      return [];
    default:
      return [];
  }
}

function hasTemplate({ header, architecture }: GgufModel): boolean {
  if ([...header.keys].some((key) => key.startsWith('tokenizer.chat_template'))) return true;
  const tokens = requiredValue(header, 'tokenizer.ggml.tokens', z.array(z.string()));
  return architecture.family.gguf?.tokenizer?.(tokens).chatTemplate !== undefined;
}

async function checkCheckpoint(files: ModelFiles, file: string): Promise<void> {
  const near = (name: string): string => files.near(file, name) ?? besideFile(file, name);
  if (!(await statelessArchitectureNear(files, file))) {
    if (!(await isWhisper(files, file))) architectureOf(await files.json(near('config.json')));
    await files.open(near('tokenizer.json'));
  }
  for (const name of await weightFilesOf(files, file))
    await readSafetensorsHeader(await files.open(name), name);
}
