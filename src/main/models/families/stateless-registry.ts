// The families without state that Stagecoach builds from checkpoints. A new one needs its file and a line here.
export { bert } from './bert.ts';
export { distilbert } from './distilbert.ts';
export { mpnet } from './mpnet.ts';
export { resnet } from './resnet.ts';
export { roberta } from './roberta.ts';
export { timm_resnet } from './timm_resnet.ts';
export { vit } from './vit.ts';
