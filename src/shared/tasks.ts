// What the tasks take and give, in the forms of Hugging Face's inference API.

/** A picture or a recording, still encoded: its bytes, or for the owner's commands a file on this PC. */
export type MediaFile = Uint8Array | { readonly path: string };

export type TextOrPair = string | { readonly text: string; readonly text_pair?: string };

export interface Comparison {
  readonly source_sentence: string;
  readonly sentences: readonly string[];
}

export interface Ranking {
  readonly query: string;
  readonly documents: readonly string[];
}

export interface Label {
  readonly label: string;
  readonly score: number;
}

/** `start` and `end` count code points, as Python does. */
export type Entity = {
  readonly score: number;
  readonly word: string;
  readonly start: number;
  readonly end: number;
} & ({ readonly entity_group: string } | { readonly entity: string; readonly index: number });

/** In pixels of the picture as it is shown, which is after its EXIF turn. */
export interface Box {
  readonly xmin: number;
  readonly ymin: number;
  readonly xmax: number;
  readonly ymax: number;
}

export interface Detection extends Label {
  readonly box: Box;
  /** Of a stage graph that classifies each thing that it finds: that stage's labels, best first. */
  readonly labels?: readonly Label[];
}

/** A picture's upright size, and its pixels at a size that suits a screen. */
export interface Preview {
  readonly width: number;
  readonly height: number;
  readonly pixels: { readonly width: number; readonly height: number; readonly rgb: Uint8Array };
}

export interface Transcript {
  readonly text: string;
  /** With `return_timestamps`. Times are in seconds. */
  readonly chunks?: readonly { text: string; timestamp: readonly [number, number] }[];
  /** The code of the language that was spoken. */
  readonly language?: string;
}

/** Over HTTP, the reply is the file itself. */
export interface Speech {
  readonly audio: Uint8Array;
  readonly content_type: string;
  readonly sampling_rate: number;
}

/** One input of each task, and the result for it. Lists of labels and scores come best first. */
export interface TaskForms {
  /** A text gives its vector. A comparison gives each sentence's cosine with the source. */
  'feature-extraction': { input: string | Comparison; result: number[] };
  'text-ranking': { input: Ranking; result: { index: number; score: number }[] };
  'text-classification': { input: TextOrPair; result: Label[] };
  'token-classification': { input: string; result: Entity[] };
  'image-classification': { input: MediaFile; result: Label[] };
  'object-detection': { input: MediaFile; result: Detection[] };
  'automatic-speech-recognition': { input: MediaFile; result: Transcript };
  'text-to-speech': { input: string; result: Speech };
}

export type TaskName = keyof TaskForms;
export type TaskInput<Name extends TaskName = TaskName> = TaskForms[Name]['input'];
export type TaskResult<Name extends TaskName = TaskName> = TaskForms[Name]['result'];

/** A task's result for each input, in the inputs' order. */
export type TaskResults<Names extends TaskName = TaskName> = {
  [Name in Names]: {
    readonly task: Name;
    readonly model: string;
    readonly results: readonly TaskResult<Name>[];
    /** What the user should know, such as that an input was cut to the model's length. */
    readonly notes: readonly string[];
  };
}[Names];

/** What a form or a command must know of a model's task. */
export interface TaskSummary {
  readonly name: TaskName;
  readonly takes: 'text' | 'picture' | 'sound';
  readonly label_count?: number;
  readonly max_tokens?: number;
  readonly voices?: readonly string[];
  /** Their codes. Absent if the model knows only one. */
  readonly languages?: readonly string[];
}

/** Hugging Face's reply. `isList` says that the request held a list of inputs, and not one. */
export function replyOf({ task, results }: TaskResults, isList = false): unknown {
  // Its clients expect a list of texts' results here, even for one text.
  return isList || task === 'text-classification' ? results : results[0];
}

/**
 * What the stages with `for_each` have added to a find or an entity, in a line. Each list is a field
 * that its manifest names, and may have such fields itself. `list` puts one list into words.
 */
export function describeAdded(item: object, list: (found: readonly Label[]) => string): string {
  const fields = Object.entries(item).filter((field): field is [string, Label[]] =>
    Array.isArray(field[1]),
  );
  const withOwn = (one: Label): Label => {
    const own = describeAdded(one, list);
    return own ? { ...one, label: `${one.label} (${own})` } : one;
  };
  return fields
    .map(([name, found]) => {
      const words = list(found.map(withOwn)) || 'none';
      return name === 'labels' ? words : `${name}: ${words}`;
    })
    .join('; ');
}

/** A parameter in an address or on a command line: a number, a truth value or a list in JSON, or else a text. */
export function parameterFromText(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
