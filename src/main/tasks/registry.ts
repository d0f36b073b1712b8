// Each task that turns inputs into results in one go. `TaskRunner` runs them all.
export { EMBEDDING } from './embedding.ts';
export { IMAGE_CLASSIFICATION } from './image-classification.ts';
export { OBJECT_DETECTION } from './object-detection.ts';
export { RANKING } from './ranking.ts';
export { TEXT_CLASSIFICATION } from './text-classification.ts';
export { TOKEN_CLASSIFICATION } from './token-classification.ts';
export { TRANSCRIPTION } from './transcription.ts';
export { SPEECH } from './speech.ts';
