// The reader of each task that import can find in a model's files.
export { textClassification, textRanking, tokenClassification } from './text.ts';
