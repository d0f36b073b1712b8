// OpenAI's /v1/audio/transcriptions and /v1/audio/translations.
import multipart from '@fastify/multipart';
import type { FastifyInstance, FastifyReply } from 'fastify';
import { z } from 'zod';
import { asStagecoachError, StagecoachError } from '../../../shared/errors.ts';
import { nameOfLanguage } from '../../../shared/languages.ts';
import { srtOf, vttOf } from '../../../shared/subtitles.ts';
import type { Host } from '../../host.ts';
import {
  languageSchema,
  NO_WORD_TIMES,
  promptSchema,
  temperatureSchema,
  transcribes,
  TRANSCRIPTION,
  transcriptOf,
} from '../../tasks/transcription.ts';
import {
  transcribe,
  type Transcribed,
  type Wishes,
} from '../../tasks/transcription/transcriber.ts';
import { invalid, parseRequest } from '../bodies.ts';
import { readForm } from '../form.ts';
import type { Intake } from '../intake.ts';
import { documented } from '../openapi.ts';
import { clientGone, errorReply, startStream, write } from '../responses.ts';

/** OpenAI's own name, which many programs can't change. It means the one such model that is stored. */
const USUAL_NAME = 'whisper-1';

const fieldsSchema = z.object({
  model: z.string().optional(),
  language: languageSchema.optional(),
  prompt: promptSchema.optional(),
  response_format: z.enum(['json', 'text', 'srt', 'vtt', 'verbose_json']).default('json'),
  temperature: z.coerce.number().pipe(temperatureSchema).default(0),
  timestamp_granularities: z.union([z.string(), z.array(z.string())]).default([]),
  stream: z.stringbool().default(false),
});
type Fields = z.infer<typeof fieldsSchema>;

/** OpenAI's fields that would change the answer, with the reason why each is refused. */
const UNSERVED = {
  include: "Stagecoach gives log-probabilities only as each segment's mean, with verbose_json",
  known_speaker_names: "Whisper doesn't tell speakers apart",
  known_speaker_references: "Whisper doesn't tell speakers apart",
};

const ROUTES = [
  ['/v1/audio/transcriptions', 'transcribe', 'What a recording says'],
  ['/v1/audio/translations', 'translate', 'What a recording says, in English'],
] as const;

export function transcriptionRoutes(app: FastifyInstance, host: Host, intake: Intake): void {
  void app.register(multipart);
  const file = z.string().meta({ format: 'binary' });
  const schemas = {
    body: { 'multipart/form-data': fieldsSchema.extend({ file }) },
    reply: { 'application/json': z.looseObject({ text: z.string() }), 'text/plain': z.string() },
  };
  for (const [route, task, summary] of ROUTES) {
    const config = { ...documented(summary, schemas).config, streamsBody: true };
    app.post(route, { config }, async (request, reply) => {
      const form = await readForm(request, (bytes) => intake.hold(reply, bytes));
      return answer(host, checkForm(form), reply, task);
    });
  }
}

async function answer(
  host: Host,
  { file, ...fields }: Fields & { file: Uint8Array },
  reply: FastifyReply,
  task: 'transcribe' | 'translate',
): Promise<unknown> {
  const { response_format: format, temperature } = fields;
  const run = (onSegment?: Wishes['onSegment']): Promise<Transcribed> =>
    host.track(clientGone(reply), async (signal) => {
      const isUsual = fields.model === USUAL_NAME && !host.store.has(USUAL_NAME);
      const { model } = await host.tasks.find(
        isUsual ? undefined : fields.model,
        signal,
        TRANSCRIPTION.name,
      );
      const { manifest } = model;
      if (!transcribes(manifest)) throw new RangeError('The model does not transcribe');
      return host.tasks.withJob({ ...model, manifest }, { signal }, (job) =>
        transcribe(job, file, {
          ...{ language: fields.language, prompt: fields.prompt, onSegment },
          translates: task === 'translate',
          needsTimes: !['json', 'text'].includes(format),
          // As with OpenAI, 0 lets the temperature rise where a window needs it.
          temperatures: temperature > 0 ? [temperature] : undefined,
        }),
      );
    });
  if (fields.stream) return stream(reply, run);

  const transcribed = await run();
  const { segments, language, seconds } = transcribed;
  const { text: written, chunks = [] } = transcriptOf(transcribed, true);
  const [text, usage] = [written.trim(), { type: 'duration', seconds: Math.ceil(seconds) }];
  const plain = (body: string): FastifyReply => reply.type('text/plain; charset=utf-8').send(body);
  switch (format) {
    case 'json':
      return { text, usage };
    case 'text':
      return plain(`${text}\n`);
    case 'srt':
      return plain(srtOf(chunks));
    case 'vtt':
      return plain(vttOf(chunks));
    case 'verbose_json': {
      const name = nameOfLanguage(task === 'translate' ? 'en' : (language ?? ''));
      const numbered = segments.map((segment, id) => ({ id, ...segment }));
      return { task, language: name, duration: seconds, text, segments: numbered, usage };
    }
  }
}

function checkForm(form: Record<string, unknown>): Fields & { file: Uint8Array } {
  const unserved = (field: string, reason: string): StagecoachError =>
    new StagecoachError(
      'unsupported_field',
      `"${field}" is not served: ${reason}.`,
      'Leave it out.',
      field,
    );
  for (const [field, reason] of Object.entries(UNSERVED))
    if (field in form) throw unserved(field, reason);
  const fields = parseRequest(fieldsSchema, form);
  if ([fields.timestamp_granularities].flat().some((unit) => unit !== 'segment'))
    throw unserved('timestamp_granularities', NO_WORD_TIMES);
  if (fields.stream && !['json', 'text'].includes(fields.response_format))
    throw invalid(
      `A stream has only text, and no ${fields.response_format}.`,
      'Leave one of them out.',
      'stream',
    );
  const { file } = form;
  if (file instanceof Uint8Array) return { ...fields, file };
  throw invalid(
    'The form has no "file".',
    'Send the recording itself, as "curl -F file=@FILE" does.',
    'file',
  );
}

/** The stream starts with its first event, so that an error before that has its own status. */
async function stream(
  reply: FastifyReply,
  run: (onSegment: Wishes['onSegment']) => Promise<Transcribed>,
): Promise<void> {
  const send = (event: object): Promise<void> => {
    if (!reply.raw.headersSent) startStream(reply, 'text/event-stream');
    return write(reply, `data: ${JSON.stringify(event)}\n\n`);
  };
  let text = '';
  try {
    await run((segment) => {
      const delta = text === '' ? segment.text.trimStart() : segment.text;
      text += delta;
      return send({ type: 'transcript.text.delta', delta });
    });
    await send({ type: 'transcript.text.done', text });
  } catch (error) {
    if (!reply.raw.headersSent) throw error;
    await send(errorReply(asStagecoachError(error)));
  }
  reply.raw.end();
}
