// ONNX decoders with recurrent state are cut, and give the tokens of the uncut file under the stock binding.
import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import { afterAll, expect, test } from 'vitest';
import type { LanguageManifest } from '../src/main/models/manifest.ts';
import { activationsAt } from '../src/main/models/part.ts';
import { checkPeerManifest } from '../src/main/models/peer-graph.ts';
import { portsOfGraph } from '../src/main/models/ports.ts';
import { tensorOf, valuesOf } from '../src/shared/tensor-values.ts';
import { elementCount } from '../src/shared/tensor.ts';
import { folderWith } from './support/folders.ts';
import { stockOutputs } from './support/graphs.ts';
import { startHost } from './support/host.ts';
import { fusedDecoder } from './support/tiny-decoders.ts';
import {
  embeddingGraph,
  HIDDEN,
  hybridFiles,
  hybridGraph,
  VOCABULARY,
  type Hybrid,
} from './support/tiny-hybrids.ts';

const { host, call, greedy, close } = await startHost({
  stages: 3,
  context: 64,
});
afterAll(close);

async function added(source: string) {
  const { name, notes } = await call('add', { source });
  return { name, notes, manifest: (await host.store.model(name)).manifest as LanguageManifest };
}
const addGraphs = (graphs: Record<string, unknown>) => added(folderWith(hybridFiles(graphs)));

const PROMPT = [3, 141, 59, 26, 53, 58, 97];

/** The stock binding reads the whole text anew for each token, so no state is carried. */
async function stockTokens(form: Hybrid, count: number) {
  const graph = hybridGraph({ ...form, takesEmbeddings: false });
  const pasts = portsOfGraph(fromBinary(ModelProtoSchema, graph))
    .inputs.filter(({ name }) => name.startsWith('past'))
    .map(({ name, shape }) => {
      const sizes = shape!.map((size, axis) =>
        typeof size === 'number' ? size : Number(axis === 0),
      );
      return tensorOf(name, 'float32', sizes, new Float32Array(elementCount(sizes)));
    });
  const ids = [...PROMPT];
  while (ids.length < PROMPT.length + count) {
    const positions = [...ids.keys()];
    const [logits] = await stockOutputs(graph, [
      tensorOf('input_ids', 'int64', [1, ids.length], ids),
      tensorOf(
        'attention_mask',
        'int64',
        [1, ids.length],
        ids.map(() => 1),
      ),
      tensorOf(
        'position_ids',
        'int64',
        [3, 1, ids.length],
        [positions, positions, positions].flat(),
      ),
      ...pasts,
    ]);
    const last = (valuesOf(logits) as Float32Array).slice(-VOCABULARY);
    const [second, best] = last.toSorted().slice(-2);
    if (best - second <= 0.01) break;
    ids.push(last.indexOf(best));
  }
  expect(ids.length).toBeGreaterThan(PROMPT.length + 3);
  return ids.slice(PROMPT.length);
}

test('each block declares its layer, its state and what it passes on', async () => {
  const { manifest } = await addGraphs({ 'model.onnx': hybridGraph() });
  expect(manifest).toMatchObject({ in_place: true, batches: true, context_limit: 512 });
  expect(manifest.end_tokens).toContain(258);
  expect(manifest.blocks.map(({ layers }) => layers)).toEqual([0, 1, 1, 1, 0]);
  expect(manifest.blocks.map(({ state }) => state)).toMatchObject([
    [],
    [
      { kind: 'recurrent', past: 'past_conv.0', shape: [HIDDEN, 2] },
      { kind: 'recurrent', past: 'past_recurrent.0', shape: [2, 16, 16] },
    ],
    Array(2).fill({ kind: 'kv', heads: 2, size: 16 }),
    [{ kind: 'recurrent', present: 'present_conv.2' }],
    [],
  ]);
  expect(activationsAt(manifest, 2)).toEqual([
    { name: 'after_0', dtype: 'float32', shape: [HIDDEN] },
  ]);
  // The table is only looked up, and the head is read whole.
  expect([0, 4].map((index) => manifest.blocks[index].read_bytes)).toEqual([
    0,
    4 * HIDDEN * VOCABULARY,
  ]);
  expect(checkPeerManifest(manifest)).toBe(manifest);
});

test("onnxruntime-genai's fused form, with two tensors across its cuts, gives the right tokens", async () => {
  const form: Hybrid = {
    names: (kind, layer) => [`past.${layer}.${kind}`, `present.${layer}.${kind}`],
    hasSkip: true,
  };
  const { name, manifest } = await addGraphs({ 'model.onnx': hybridGraph(form) });
  expect(activationsAt(manifest, 3)).toHaveLength(2);
  const expected = await stockTokens(form, 8);
  expect(await greedy(name, PROMPT, expected.length)).toEqual(expected);
});

test("transformers.js's three graphs become one text model that gives the right tokens", async () => {
  const form = { isPlain: true, slicesMask: true, takesEmbeddings: true };
  const { name, notes, manifest } = await addGraphs({
    'onnx/decoder_model_merged.onnx': 'The 4-bit variant is preferred.',
    'onnx/decoder_model_merged_q4.onnx': hybridGraph(form),
    'onnx/embed_tokens.onnx': "The decoder's own variant is preferred.",
    'onnx/embed_tokens_q4.onnx': embeddingGraph(),
    'onnx/vision_encoder.onnx': 'It is left out.',
  });
  expect(notes).toContainEqual(expect.stringMatching(/left out: .*vision_encoder.onnx/));
  expect(manifest.blocks).toHaveLength(5);
  // A batch's mask would blank the tokens of its shorter rows.
  expect(manifest).toMatchObject({ in_place: true, batches: false });
  const expected = await stockTokens(form, 8);
  expect(await greedy(name, PROMPT, expected.length)).toEqual(expected);
});

test("genai_config.json may name the state and the embedding's file", async () => {
  const decoder = {
    filename: 'text.onnx',
    inputs: { past_conv_names: 'conv_in_%d' },
    outputs: { present_conv_names: 'conv_out_%d' },
  };
  const names: Hybrid['names'] = (kind, layer) =>
    kind === 'conv'
      ? [`conv_in_${layer}`, `conv_out_${layer}`]
      : [`past_key_values.${layer}.recurrent_state`, `present.${layer}.recurrent_state`];
  const { manifest } = await addGraphs({
    'genai_config.json': { model: { decoder, embedding: { filename: 'embedding.onnx' } } },
    'text.onnx': hybridGraph({ names, takesEmbeddings: true }),
    'embedding.onnx': embeddingGraph(),
  });
  expect(manifest.blocks[1].state.map(({ past }) => past)).toEqual([
    'conv_in_0',
    'past_key_values.0.recurrent_state',
  ]);
});

test('a decoder that takes embeddings says which graph is missing', async () => {
  const { notes } = await addGraphs({ 'decoder.onnx': hybridGraph({ takesEmbeddings: true }) });
  expect(notes).toContainEqual(
    expect.stringMatching(/plain graph.*no embed_tokens.onnx lies beside/),
  );
});

test('windowed attention declares its window', async () => {
  const { manifest } = await added(fusedDecoder({ attributes: { local_window_size: 7n } }));
  expect(manifest.blocks[1].state).toMatchObject([{ window: 7 }, { window: 7 }]);
});

test("rotary tables that follow the mask's width keep sequences from sharing a run", async () => {
  expect((await added(fusedDecoder())).manifest.batches).toBe(true);
  expect((await added(fusedDecoder({ longFrom: 20 }))).manifest.batches).toBe(false);
});
