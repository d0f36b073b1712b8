// The families that Stagecoach builds from checkpoints. A new one needs its file and a line here.
export { gemma3 } from './gemma3.ts';
export { gemma4 } from './gemma4.ts';
export { gpt_oss } from './gpt_oss.ts';
export { granite } from './granite.ts';
export { lfm2 } from './lfm2.ts';
export { llama } from './llama.ts';
export { mistral } from './mistral.ts';
export { phi3 } from './phi3.ts';
export { qwen2 } from './qwen2.ts';
export { qwen3 } from './qwen3.ts';
export { qwen3_5 } from './qwen3_5.ts';
export { qwen3_5_moe } from './qwen3_5_moe.ts';
export { qwen3_moe } from './qwen3_moe.ts';
export { smollm3 } from './smollm3.ts';
