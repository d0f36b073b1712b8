// The families that Stagecoach builds from checkpoints. A new one needs its file and a line here.
export { lfm2 } from './lfm2.ts';
export { llama } from './llama.ts';
export { mistral } from './mistral.ts';
export { qwen2 } from './qwen2.ts';
export { qwen3 } from './qwen3.ts';
export { qwen3_5 } from './qwen3_5.ts';
export { smollm3 } from './smollm3.ts';
