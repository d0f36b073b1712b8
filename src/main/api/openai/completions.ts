// OpenAI's chat and text completions. A route reads the request, hands it to `tasks/generator.ts`,
// and writes what comes back as one reply or as a stream of events.
import { randomUUID } from 'node:crypto';
import type { FastifyInstance, FastifyReply } from 'fastify';
import { at } from '../../../shared/lists.ts';
import type { Host } from '../../host.ts';
import type { Generation, GenerationListener } from '../../tasks/generator.ts';
import type { FinishedChoice } from '../../tasks/text/choice.ts';
import {
  parseGenerationRequest,
  requestSchema,
  usesFunctions,
  type GenerationRequest,
} from '../../tasks/text/request.ts';
import { BODY_LIMITS, checkSizeBesidePictures } from '../bodies.ts';
import { EVENT_STREAM, streamLive, type StreamForm } from '../live-stream.ts';
import { documented } from '../openapi.ts';
import { clientGone, errorReply } from '../responses.ts';
import { CHAT, CHAT_WITH_FUNCTIONS, metaOf, TEXT, usageOf, type Form } from './replies.ts';

/** One request on its way to a reply. */
interface Exchange {
  readonly form: Form;
  readonly request: GenerationRequest;
  readonly reply: FastifyReply;
  readonly head: { id: string; created: number };
  readonly generate: (listener?: Partial<GenerationListener>) => Promise<Generation>;
}

export function completionRoutes(app: FastifyInstance, host: Host): void {
  const route = (url: string, summary: string, routeForm: Form, canStream = true): void => {
    const { whole, chunk } = routeForm.schemas;
    const content = { 'application/json': whole, ...(canStream && { 'text/event-stream': chunk }) };
    const options = documented(summary, { body: requestSchema, reply: content });
    // A chat's body may hold pictures.
    const bodyLimit = routeForm === CHAT ? BODY_LIMITS.chat : BODY_LIMITS.json;
    app.post(url, { ...options, bodyLimit }, ({ body, ip }, reply) => {
      if (routeForm === CHAT) checkSizeBesidePictures(body);
      const request = parseGenerationRequest(body);
      const form = routeForm === CHAT && usesFunctions(request) ? CHAT_WITH_FUNCTIONS : routeForm;
      const id = request.request_id ?? request.id ?? `${form.idPrefix}-${randomUUID()}`;
      const head = { id, created: Math.floor(Date.now() / 1000) };
      const asker = { client: `${ip} ${request.user ?? ''}`, task: form.task };
      return host.track(clientGone(reply), (signal) => {
        const generate: Exchange['generate'] = (listener) =>
          host.generator.answer(request, { ...asker, signal, ...listener });
        const exchange = { form, request, reply, head, generate };
        return canStream && request.stream ? stream(exchange) : answerWhole(exchange);
      });
    });
  };
  route('/v1/chat/completions', 'Answers a chat', CHAT);
  route('/v1/completions', 'Continues a prompt', TEXT);
  route('/generate', 'Continues a prompt, and never streams', TEXT, false);
}

function endOf(form: Form, { finishReason, hiddenState }: FinishedChoice): object {
  const reason = finishReason === 'tool_calls' ? form.callReason : finishReason;
  return { finish_reason: reason, hidden_states: hiddenState };
}

async function answerWhole({ form, head, generate }: Exchange): Promise<object> {
  const generation = await generate();
  const choices = generation.choices.map((choice, index) => ({
    index,
    ...form.whole(choice),
    ...endOf(form, choice),
    output_ids: choice.ids,
  }));
  const figures = { usage: usageOf(generation), meta_info: metaOf(generation) };
  return { ...head, object: form.object, model: generation.model, choices, ...figures };
}

const DONE = 'data: [DONE]\n\n';
const eventOf = (data: object): string => `data: ${JSON.stringify(data)}\n\n`;

const STREAM: StreamForm = {
  contentType: EVENT_STREAM,
  heartbeat: () => ': keep-alive\n\n',
  failure: (error) => eventOf(errorReply(error)) + DONE,
};

function stream({ form, request, reply, head, generate }: Exchange): Promise<undefined> {
  let model = '';
  let opened = 0;
  const chunk = (choices: object[], fields?: object): string =>
    eventOf({ ...head, object: form.chunkObject, model, choices, ...fields });
  const open = (): string =>
    form.opening ? chunk([{ index: opened++, ...form.opening, finish_reason: null }]) : '';
  const close = (index: number, choice: FinishedChoice, fields?: object): string =>
    chunk([{ index, ...form.closing, ...endOf(form, choice) }], fields);
  return streamLive(reply, STREAM, async (send) => {
    const generation = await generate({
      onStart(name) {
        model = name;
        void send(open());
      },
      async onGrowth(index, growth) {
        for (const body of form.chunks(growth))
          await send(chunk([{ index, ...body, finish_reason: null }]));
      },
      // The last choice is closed below, because its closing chunk carries the usage and timings.
      onChoice: (index, choice, isLast) =>
        isLast ? undefined : send(close(index, choice) + open()),
    });
    const usage = usageOf(generation);
    const usageAlone = request.stream_options?.include_usage === true;
    const last = generation.choices.length - 1;
    const closing = close(last, at(generation.choices, last), {
      meta_info: metaOf(generation),
      usage: usageAlone ? undefined : usage,
    });
    return closing + (usageAlone ? chunk([], { usage }) : '') + DONE;
  });
}
