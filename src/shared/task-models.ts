// The published models that Stagecoach suggests for tasks other than chat. All are small enough for any
// PC, so unlike the catalogue's chat models they need no plan.

export interface TaskModel {
  /** What to give to `add`. */
  readonly source: string;
  /** What `add` calls it. */
  readonly name: string;
  readonly use: string;
  readonly licence: string;
  /** Of its weights. */
  readonly downloadBytes: number;
}

const APACHE = 'Apache 2.0';

const LISTED: [source: string, use: string, licence: string, downloadBytes: number][] = [
  ['openai/whisper-base', 'Transcribes recordings', APACHE, 290_403_936],
  [
    'rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx',
    'Reads English aloud',
    'MIT',
    63_531_379,
  ],
  ['microsoft/resnet-50', 'Says what a photo shows', APACHE, 102_482_854],
  [
    'sentence-transformers/all-MiniLM-L6-v2',
    'Embeds English texts, for search',
    APACHE,
    90_868_376,
  ],
  [
    'sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2',
    'Embeds texts in many languages',
    APACHE,
    470_641_600,
  ],
  [
    'cross-encoder/ms-marco-MiniLM-L6-v2',
    'Ranks English documents for a query',
    APACHE,
    90_870_598,
  ],
  [
    'distilbert/distilbert-base-uncased-finetuned-sst-2-english',
    'Tells praise from criticism, in English',
    APACHE,
    267_832_558,
  ],
  ['dslim/bert-base-NER', 'Finds names and places in English texts', 'MIT', 433_292_294],
];

export const TASK_MODELS: readonly TaskModel[] = LISTED.map(
  ([source, use, licence, downloadBytes]) => {
    const name = source.replace(/^.*\/|\.onnx$/g, '');
    return { source, name, use, licence, downloadBytes };
  },
);
