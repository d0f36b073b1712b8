// The schema of each task that a graph's manifest can have as its `task`.
export { textClassification, textRanking, tokenClassification } from './text.ts';
export { imageClassification, objectDetection } from './pictures.ts';
export { textToSpeech } from './speech.ts';
