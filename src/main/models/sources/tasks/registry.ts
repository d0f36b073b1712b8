// The reader of each task that import can find in a model's files.
export { imageClassification, objectDetection } from './pictures.ts';
export { textClassification, textRanking, tokenClassification } from './text.ts';
export { textToSpeech } from './speech.ts';
