// Whisper's long-form decoding (Radford et al., 2022, section 4.5): a recording is one sequence, which
// hears one window after another. docs/tasks.md says where this differs from the paper's, and why.
import { deflateSync } from 'node:zlib';
import { StagecoachError } from '../../../shared/errors.ts';
import { languageNamed } from '../../../shared/languages.ts';
import { at, sum } from '../../../shared/lists.ts';
import { ENCODED } from '../../../shared/decoder/state.ts';
import type { MediaFile } from '../../../shared/tasks.ts';
import type { Tensor } from '../../../shared/tensor.ts';
import type { RouteShape } from '../../engine/executor.ts';
import { FORBIDDEN, GREEDY, Sampler } from '../../engine/sampler.ts';
import type { Sequence } from '../../engine/sequence.ts';
import { layerCount, type LanguageManifest } from '../../models/manifest.ts';
import type { Transcription } from '../../models/tasks/transcription.ts';
import type { TaskJob } from '../task.ts';
import type { Tokenizer } from '../text/text-program.ts';
import { isSteady, Recording, secondsOf, type Window } from './recording.ts';
import { cutAtSeam, spansOf } from './segments.ts';

export type Transcribing = LanguageManifest & { readonly transcription: Transcription };

/** The paper's values. A window that repeats itself, or that the model doubts, is tried at the next temperature. */
export const TEMPERATURES = [0, 0.2, 0.4, 0.6, 0.8, 1];
export const THRESHOLDS = { compression: 2.4, logprob: -1, noSpeech: 0.6 };
/** For noise, Whisper writes a stock phrase such as "Thank you", and doubts it too little for the paper's limit. */
const PHRASE = { tokens: 16, logprob: -0.5 };
/** Distil-Whisper has two layers, and was hardly trained to go on from a text. */
const FEWEST_LAYERS_TO_GO_ON = 3;
/** Text that needed a higher temperature would lead the next window astray. */
const MOST_TRUSTED_TEMPERATURE = 0.5;
/** A window's first segment must start in its first second, so a longer silence is skipped up to its last frames. */
const SILENCE = { skipped: 200, kept: 20 };
/** A window whose text doesn't fit the context is halved, but not into pieces that hold only a word or two. */
const FEWEST_FRAMES_TO_HALVE = 400;

export interface Wishes {
  /** A code or a name. Without it, the language is that of the first speech. */
  readonly language?: string;
  readonly translates?: boolean;
  /** Words and a style to go by. Each window follows it. */
  readonly prompt?: string;
  /** Whether a window is shown the text of the one before it. */
  readonly goesOn?: boolean;
  /** A recording of more than one window is always read with timestamps. */
  readonly needsTimes?: boolean;
  readonly temperatures?: readonly number[];
  readonly thresholds?: Partial<typeof THRESHOLDS>;
  readonly maxTokens?: number;
  readonly onSegment?: (segment: Segment) => Promise<void>;
}

/** The figures of one try at a window, by the names of OpenAI's `verbose_json`. */
interface Figures {
  readonly temperature: number;
  readonly avg_logprob: number;
  readonly compression_ratio: number;
}

/** Times are in seconds, and `seek` is its window's first frame. */
export interface Segment extends Figures {
  readonly seek: number;
  readonly start: number;
  readonly end: number;
  readonly text: string;
  readonly tokens: readonly number[];
  readonly no_speech_prob: number;
}

export interface Transcribed {
  readonly segments: readonly Segment[];
  /** Undefined if nothing was said. */
  readonly language: string | undefined;
  readonly seconds: number;
}

interface Attempt {
  readonly tokens: readonly number[];
  /** Whether it ended by itself. */
  readonly isComplete: boolean;
  /** Whether it has passed the thresholds. */
  readonly isGood?: boolean;
  readonly figures: Figures;
}

type Language = NonNullable<Transcription['multilingual']>['languages'][number];

/** What the model makes of a window before it writes. */
interface Heard {
  readonly encoded: Tensor;
  readonly noSpeech: number;
  readonly isSteady: boolean;
  readonly language: Language | undefined;
}

export async function transcribe(
  job: TaskJob<Transcribing>,
  file: MediaFile,
  wishes: Wishes,
): Promise<Transcribed> {
  const { engine, media, model, signal, onProgress } = job;
  const language = languageFor(job, wishes);
  const sequence = engine.open({ model, client: '', onProgress });
  try {
    return await media.session(model.id, signal, async (operate) => {
      const recording = await Recording.open(operate, file, model.manifest.transcription);
      // Those with a session may have to wait for a slot, so none with a slot may wait for a session.
      await engine.turn(sequence, signal);
      return new Transcriber(job, sequence, wishes, language).run(recording);
    });
  } finally {
    await engine.close(sequence);
  }
}

/** Throws if the model can't do what is wished. Undefined if the language is to be detected, or can't be told. */
function languageFor({ model }: TaskJob<Transcribing>, wishes: Wishes): Language | undefined {
  const { languages = [{ code: 'en', token: 0 }], usual } =
    model.manifest.transcription.multilingual ?? {};
  const isMultilingual = model.manifest.transcription.multilingual !== undefined;
  if (wishes.translates && !isMultilingual) {
    const message = `"${model.name}" knows only English, and so can't translate.`;
    throw new StagecoachError('invalid_request', message, 'Use a model without ".en".', 'model');
  }
  const said = wishes.language ?? usual;
  const language = said === undefined ? undefined : languageNamed(languages, said);
  if (said === undefined || language) return isMultilingual ? language : undefined;
  throw new StagecoachError(
    'invalid_request',
    `"${model.name}" doesn't know the language ${JSON.stringify(said)}.`,
    `Its languages are: ${languages
      .map(({ code }) => code)
      .sort()
      .join(', ')}.`,
    'language',
  );
}

class Transcriber {
  private readonly facts: Transcription;
  private readonly tokenizer: Tokenizer;
  private readonly thresholds: typeof THRESHOLDS;
  private started: Promise<RouteShape> | undefined;
  private prompt: Promise<number[]> | undefined;
  /** The last tokens that were written, which the next window goes on from. */
  private previous: readonly number[] = [];

  constructor(
    private readonly job: TaskJob<Transcribing>,
    private readonly sequence: Sequence,
    private readonly wishes: Wishes,
    private language: Language | undefined,
  ) {
    this.facts = job.model.manifest.transcription;
    this.tokenizer = job.text.tokenizerOf(job.model.manifest, job.signal);
    this.thresholds = { ...THRESHOLDS, ...wishes.thresholds };
  }

  async run(recording: Recording): Promise<Transcribed> {
    const segments: Segment[] = [];
    for (let seek = 0, most, window; (window = await recording.windowAt(seek, most));) {
      most = undefined;
      const { seconds } = recording;
      const fraction = seconds ? Math.min(secondsOf(seek) / seconds, 1) : undefined;
      this.job.onProgress({ text: 'Transcribing', fraction });
      const { silentFrames, frames, isLast } = window;
      if (silentFrames === frames && isLast) break;
      if (silentFrames === frames || silentFrames >= SILENCE.skipped) {
        seek += Math.max(silentFrames - SILENCE.kept, 1);
        continue;
      }
      const { found, advance } = await this.read(window, seek);
      if (advance === 0) most = frames >> 1;
      for (const segment of found) await this.wishes.onSegment?.(segment);
      segments.push(...found);
      seek += advance;
    }
    const language = this.language?.code ?? (this.facts.multilingual ? undefined : 'en');
    return { segments, language, seconds: recording.seconds ?? 0 };
  }

  /** Doesn't advance if the window's first segment alone has more tokens than fit. */
  private async read(window: Window, seek: number): Promise<{ found: Segment[]; advance: number }> {
    const heard = await this.hear(window);
    const isWhole = seek === 0 && window.isLast && !this.wishes.needsTimes;
    let attempt = await this.write(heard, !isWhole);
    // Only timestamps tell where to go on after an answer that ran out of room.
    if (attempt?.isComplete === false && isWhole && this.wishes.maxTokens === undefined)
      attempt = await this.write(heard, true);
    if (!attempt) {
      this.previous = [];
      return { found: [], advance: window.frames };
    }
    const spans = spansOf(attempt.tokens, this.facts.no_timestamps + 1, window.frames);
    const overflows = !attempt.isComplete && !spans.some(({ isClosed }) => isClosed);
    const mayHalve = this.wishes.maxTokens === undefined && window.frames >= FEWEST_FRAMES_TO_HALVE;
    if (overflows && attempt.isGood && mayHalve) return { found: [], advance: 0 };
    const texts = await this.textsOf(spans.map(({ tokens }) => tokens));
    const { kept, seam } = cutAtSeam(
      spans.map((span, index) => ({ ...span, text: at(texts, index) })),
      { ...window, isComplete: attempt.isComplete },
    );
    const found = kept
      .filter(({ text }) => text.trim() !== '')
      .map(({ start, end, text, tokens }) => ({
        ...{ seek, start: secondsOf(seek + start), end: secondsOf(seek + end) },
        ...{ text, tokens, ...attempt.figures, no_speech_prob: heard.noSpeech },
      }));
    if (found.length > 0) this.language = heard.language;
    const { goesOn = layerCount(this.job.model.manifest.blocks) >= FEWEST_LAYERS_TO_GO_ON } =
      this.wishes;
    const isTrusted =
      goesOn && attempt.isGood && attempt.figures.temperature < MOST_TRUSTED_TEMPERATURE;
    this.previous = isTrusted ? found.flatMap(({ tokens }) => tokens) : [];
    return { found, advance: seam };
  }

  /** After the start token, the model says which language it hears, or that it hears no speech. */
  private async hear({ features, loudness }: Window): Promise<Heard> {
    const { job, sequence, facts } = this;
    const { engine, model, signal, onProgress } = job;
    // The decoder is placed first: its ends must stay on this PC, and the encoder can go anywhere.
    await (this.started ??= engine.start(sequence, [], signal));
    const outputs = await engine.encode(model, [features], { signal, onProgress });
    const encoded = { ...at(outputs, 0), name: ENCODED };
    const languages = this.language ? [this.language] : (facts.multilingual?.languages ?? []);
    const named = [facts.no_speech, ...languages.map(({ token }) => token)];
    const tokens = [facts.start];
    const sampler = new Sampler({ ...GREEDY, scoring: { targets: [], top: 0, named } }, tokens);
    const logprobs: number[] = [];
    for await (const { scores = [] } of engine.run(sequence, { tokens, encoded, sampler }, signal))
      logprobs.push(...at(scores, 0).named.map(([, logprob]) => logprob));
    const [noSpeech = -Infinity, ...ofLanguages] = logprobs;
    const language = languages[ofLanguages.indexOf(Math.max(...ofLanguages))];
    return { encoded, noSpeech: Math.exp(noSpeech), isSteady: isSteady(loudness), language };
  }

  /** Undefined if the window has no speech. If no try is good, this gives the least bad. */
  private async write(heard: Heard, withTimes: boolean): Promise<Attempt | undefined> {
    const { compression, logprob, noSpeech } = this.thresholds;
    const repeats = ({ figures }: Attempt): boolean => figures.compression_ratio > compression;
    if (heard.noSpeech > noSpeech && heard.isSteady) return undefined;
    const attempts: Attempt[] = [];
    for (const temperature of this.wishes.temperatures ?? TEMPERATURES) {
      const attempt = await this.attempt(heard, withTimes, temperature);
      const isDoubted = attempt.figures.avg_logprob < logprob;
      const isPhrase =
        attempt.tokens.length <= PHRASE.tokens && attempt.figures.avg_logprob < PHRASE.logprob;
      if (heard.noSpeech > noSpeech && (isDoubted || isPhrase || repeats(attempt)))
        return undefined;
      if (!isDoubted && !repeats(attempt)) return { ...attempt, isGood: true };
      attempts.push(attempt);
    }
    return attempts.sort(
      (a, b) =>
        Number(repeats(a)) - Number(repeats(b)) || b.figures.avg_logprob - a.figures.avg_logprob,
    )[0];
  }

  private async attempt(
    { encoded, language }: Heard,
    withTimes: boolean,
    temperature: number,
  ): Promise<Attempt> {
    const { job, sequence, facts, wishes } = this;
    const { end, no_timestamps: noTimestamps, multilingual } = facts;
    const { context = 0 } = (await this.started) ?? {};
    const task = multilingual?.[wishes.translates ? 'translate' : 'transcribe'];
    const opening = [facts.start, language?.token, task, withTimes ? undefined : noTimestamps];
    const prompt = await this.promptFor(context);
    const tokens = [...prompt, ...opening.filter((token) => token !== undefined)];
    if (tokens.length >= context) {
      const message = `A context of ${context} tokens leaves no room for a transcript.`;
      throw new StagecoachError('context_exceeded', message, 'Raise --context.');
    }
    const first = noTimestamps + 1;
    const suppressed = [...facts.suppressed, ...(withTimes ? [noTimestamps] : [])];
    const sampler = new Sampler(
      {
        ...GREEDY,
        ...{ temperature, seed: String(temperature), endTokens: new Map([[end, 0]]) },
        maxTokens: Math.min(context - tokens.length, wishes.maxTokens ?? Infinity),
        bias: suppressed.map((token) => [token, FORBIDDEN]),
        transcript: {
          not_first: facts.not_first,
          timestamps: withTimes
            ? { end, first, latest_start: first + facts.latest_start }
            : undefined,
        },
      },
      tokens,
    );
    const work = { tokens, from: tokens.length - 1, encoded, sampler };
    const rated: [token: number, logprob: number][] = [];
    for await (const { scores = [] } of job.engine.run(sequence, work, job.signal))
      rated.push(...scores.map(({ token }) => token));
    const written = rated.map(([token]) => token).filter((token) => token !== end);
    const text = Buffer.from(at(await this.textsOf([written]), 0));
    const figures = {
      temperature,
      avg_logprob: sum(rated.map(([, logprob]) => logprob)) / rated.length,
      compression_ratio: text.length / deflateSync(text).length,
    };
    return { tokens: written, isComplete: sampler.isComplete, figures };
  }

  /** The user's prompt, and then the window before. As in training, they fill at most half of the context. */
  private async promptFor(context: number): Promise<number[]> {
    const most = Math.max(Math.floor(context / 2) - 1, 1);
    const own = await (this.prompt ??= this.encodePrompt());
    if (own.length > most) this.job.note(`Only the prompt's last ${most} tokens were used.`);
    const room = most - own.length;
    const tokens = room > 0 ? [...own, ...this.previous.slice(-room)] : own.slice(-most);
    return tokens.length > 0 ? [this.facts.previous, ...tokens] : [];
  }

  private async encodePrompt(): Promise<number[]> {
    const prompt = this.wishes.prompt?.trim();
    const tokens = prompt ? await this.tokenizer.encode(` ${prompt}`) : [];
    return tokens.filter((token) => token < this.facts.end);
  }

  private textsOf(lists: readonly (readonly number[])[]): Promise<string[]> {
    const texts = lists.map((tokens) => tokens.filter((token) => token < this.facts.end));
    return this.tokenizer.decode(texts, { skipsSpecial: true });
  }
}
