// What the media program can do. Each operation takes one object, and loads its library when it is called.
export { decodePicture } from './pictures/decode.ts';
export { previewPicture } from './pictures/preview.ts';
export { cropPicture } from './pictures/crop.ts';
export { preparePicture } from './pictures/prepare.ts';
export { openLogMel, readLogMel } from './log-mel.ts';
export { cutPatches, measurePicture } from './pictures/patches.ts';
export { phonemize } from './sound/phonemes.ts';
export { addToRecording, beginRecording, endRecording } from './sound/recording.ts';
