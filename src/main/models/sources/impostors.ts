import fs from 'node:fs';
import { StagecoachError, type ErrorCode } from '../../../shared/errors.ts';

const EXPORT = "Add the model's GGUF file, its safetensors checkpoint or its ONNX export instead.";

/** Files that people take for a model, known by their first bytes or their name. */
const IMPOSTORS: { start?: RegExp; name?: RegExp; code: ErrorCode; is: string; remedy: string }[] =
  [
    {
      start: /^version https:\/\/git-lfs/,
      code: 'file_damaged',
      is: 'a Git LFS pointer, not the file that it stands for',
      remedy: 'Run "git lfs pull" in its folder, or add the model by its Hugging Face id.',
    },
    {
      start: /^(\xef\xbb\xbf)?\s*<(!doctype html|html|head|!--)/i,
      code: 'file_damaged',
      is: 'a saved web page',
      remedy: "Use the page's download button, or add the model by its Hugging Face id.",
    },
    {
      name: /\.gguf(\.part\d+of\d+|-split-[a-z])$/i,
      code: 'file_damaged',
      is: 'a piece of a GGUF file that was cut up for the upload',
      remedy: 'Join the pieces into one .gguf file, with "copy /b" or "cat", and add that.',
    },
    {
      start: /^PK.{28}[^/]*\/data\.pkl/s,
      name: /(\.(pt|pth|ckpt)|pytorch_model[^/]*\.bin)$/i,
      code: 'weight_format_unsupported',
      is: 'a PyTorch file, which only PyTorch can run',
      remedy: EXPORT,
    },
  ];

export function hasImpostorName(name: string): boolean {
  return IMPOSTORS.some((impostor) => impostor.name?.test(name));
}

/** Throws if a file is one of the impostors. Without `file`, only the name is looked at. */
export function refuseImpostor(file: string | undefined, name: string): void {
  const start = Buffer.alloc(256);
  if (file !== undefined) {
    const descriptor = fs.openSync(file, 'r');
    fs.readSync(descriptor, start);
    fs.closeSync(descriptor);
  }
  const impostor =
    IMPOSTORS.find((candidate) => candidate.start?.test(start.toString('latin1'))) ??
    IMPOSTORS.find((candidate) => candidate.name?.test(name));
  if (impostor)
    throw new StagecoachError(impostor.code, `"${name}" is ${impostor.is}.`, impostor.remedy);
}
