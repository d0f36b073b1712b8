import { create } from '@bufbuild/protobuf';
import { ModelProtoSchema, type ModelProto, type ValueInfoProto } from 'onnx-buf';
import { StagecoachError } from '../../../shared/errors.ts';
import { at } from '../../../shared/lists.ts';
import { bytesOf, DTYPES } from '../../../shared/tensor.ts';
import type { Blobs } from '../blobs.ts';
import { declare } from '../ports.ts';
import type { Architecture } from './config.ts';
import { GraphBuilder } from './graph-builder.ts';
import { rotaryTable } from './rotary.ts';
import { stackWeights, type Weight } from './weights.ts';

const FLOAT = DTYPES.float32.onnx;
const INT32 = BigInt(DTYPES.int32.onnx);

/** Makes an ONNX decoder with fused attention from a checkpoint's stored weights. */
export function buildDecoder(
  architecture: Architecture,
  weights: ReadonlyMap<string, Weight>,
  blobs: Blobs,
): Promise<ModelProto> {
  return new DecoderGraph(architecture, new Map(weights), blobs).build();
}

class DecoderGraph {
  private readonly graph = new GraphBuilder();
  /** Fused attention rotates only heads whose size is a multiple of 16. */
  private readonly fusesRotary: boolean;

  constructor(
    private readonly architecture: Architecture,
    private readonly unused: Map<string, Weight>,
    private readonly blobs: Blobs,
  ) {
    this.fusesRotary = architecture.headSize % 16 === 0;
  }

  async build(): Promise<ModelProto> {
    const { graph, architecture } = this;
    const { hiddenSize, windows } = architecture;
    // Of two tied tensors a file keeps either. If it has both, each is used, as in transformers 5.
    const tables = ['embed_tokens.weight', 'lm_head.weight'];
    const stored = tables.filter((name) => this.unused.has(name));
    const isTied = architecture.tiedEmbedding && stored.length === 1;
    const embedding = this.take(at(isTied ? stored : tables, 0), [null, hiddenSize]);
    const head = isTied ? embedding : this.take('lm_head.weight', [null, hiddenSize]);
    await this.addPositions();
    const streams = [graph.lookUp('input_ids', 'embedding', embedding)];
    for (const [layer, window] of windows.entries()) {
      streams.push(await this.layer(at(streams, layer), layer, window));
    }
    graph.linear(this.norm(at(streams, windows.length), 'norm', hiddenSize), 'logits', head);
    this.refuseLeftovers();

    const tokens = ['batch', 'tokens'];
    return create(ModelProtoSchema, {
      irVersion: 10n,
      producerName: 'stagecoach',
      opsetImport: [
        { domain: '', version: 21n },
        { domain: 'com.microsoft', version: 1n },
      ],
      graph: {
        name: 'decoder',
        node: graph.nodes,
        initializer: graph.initializers,
        valueInfo: streams.map((name) => declare(name, FLOAT, [...tokens, hiddenSize])),
        input: [
          declare('input_ids', DTYPES.int64.onnx, tokens),
          declare('attention_mask', DTYPES.int64.onnx, ['batch', 'total']),
          ...(this.fusesRotary ? [] : [declare('position_ids', DTYPES.int64.onnx, tokens)]),
          ...this.caches('past_key_values', 'past'),
        ],
        output: [
          declare('logits', FLOAT, [...tokens, at(head.shape, 0)]),
          ...this.caches('present', 'present'),
        ],
      },
    });
  }

  private caches(prefix: string, length: string): ValueInfoProto[] {
    const { windows, keyValueHeads, headSize } = this.architecture;
    const shape = ['batch', keyValueHeads, length, headSize];
    return windows.flatMap((_, layer) =>
      ['key', 'value'].map((kind) => declare(`${prefix}.${layer}.${kind}`, FLOAT, shape)),
    );
  }

  /** What every layer's attention reads: the rotary tables, and the lengths that the mask gives. */
  private async addPositions(): Promise<void> {
    const { graph, architecture } = this;
    const shape = [architecture.maxPositions, architecture.headSize / 2];
    for (const wave of ['cos', 'sin'] as const) {
      const data = await this.blobs.write([bytesOf(rotaryTable(architecture, wave))]);
      graph.floats(wave, { shape, data });
    }
    const one = graph.integers('one', [1]);
    graph.node('ReduceSum', ['attention_mask', one], 'lengths', { keepdims: 0n });
    graph.node('Cast', [graph.node('Sub', ['lengths', one], 'last')], 'last_positions', {
      to: INT32,
    });
    graph.node('Shape', ['attention_mask'], 'mask_shape');
    graph.node('Gather', ['mask_shape', graph.integers('token_axis', [1], [])], 'mask_width');
    graph.node('Cast', ['mask_width'], 'total_length', { to: INT32 });
  }

  private async layer(input: string, layer: number, window: number | null): Promise<string> {
    const { graph } = this;
    const { hiddenSize, mlpSize, heads, keyValueHeads, headSize, epsilon } = this.architecture;
    const name = `layers.${layer}`;
    const caches = (prefix: string): string[] => [
      `${prefix}.${layer}.key`,
      `${prefix}.${layer}.value`,
    ];
    const projected = await this.queryKeyValue(
      this.norm(input, `${name}.input_layernorm`, hiddenSize),
      name,
    );
    const attended = graph.node(
      'com.microsoft:GroupQueryAttention',
      [
        ...projected,
        ...caches('past_key_values'),
        'last_positions',
        'total_length',
        ...(this.fusesRotary ? ['cos', 'sin'] : []),
      ],
      [`${name}.attention`, ...caches('present')],
      {
        num_heads: BigInt(heads),
        kv_num_heads: BigInt(keyValueHeads),
        do_rotary: BigInt(this.fusesRotary),
        local_window_size: BigInt(window ?? -1),
      },
    );
    const mixed = await this.linear(
      attended,
      { [`${name}.self_attn.o_proj`]: hiddenSize },
      heads * headSize,
    );
    const normed = graph.node(
      'com.microsoft:SkipSimplifiedLayerNormalization',
      [input, mixed, this.vector(`${name}.post_attention_layernorm.weight`, hiddenSize)],
      [`${name}.mlp_input`, '', '', `${name}.residual`],
      { epsilon },
    );
    // Gate and up stay two multiplications: stacked into one, they were slower.
    const gate = await this.linear(normed, { [`${name}.mlp.gate_proj`]: mlpSize }, hiddenSize);
    const up = await this.linear(normed, { [`${name}.mlp.up_proj`]: mlpSize }, hiddenSize);
    const opened = graph.node(
      'Mul',
      [gate, graph.node('Sigmoid', [gate], `${gate}/sigmoid`)],
      `${gate}/silu`,
    );
    const gated = graph.node('Mul', [opened, up], `${name}.mlp.gated`);
    const down = await this.linear(gated, { [`${name}.mlp.down_proj`]: hiddenSize }, mlpSize);
    return graph.node('Add', [`${name}.residual`, down], `${name}.output`);
  }

  /** Attention's first three inputs: one packed tensor, unless query and key need work of their own. */
  private async queryKeyValue(input: string, layerName: string): Promise<string[]> {
    const { hiddenSize, heads, keyValueHeads, headSize, headNorms } = this.architecture;
    const name = `${layerName}.self_attn`;
    const query = { [`${name}.q_proj`]: heads * headSize };
    const key = { [`${name}.k_proj`]: keyValueHeads * headSize };
    const value = { [`${name}.v_proj`]: keyValueHeads * headSize };
    if (this.fusesRotary && !headNorms) {
      return [await this.linear(input, { ...query, ...key, ...value }, hiddenSize), '', ''];
    }
    return [
      this.prepareHeads(await this.linear(input, query, hiddenSize), `${name}.q_norm`, heads),
      this.prepareHeads(await this.linear(input, key, hiddenSize), `${name}.k_norm`, keyValueHeads),
      await this.linear(input, value, hiddenSize),
    ];
  }

  private prepareHeads(input: string, normName: string, heads: number): string {
    const { graph } = this;
    const { headSize, headNorms } = this.architecture;
    const reshape = (from: string, to: string, sizes: number[]): string =>
      graph.node('Reshape', [from, graph.integers(`${to}/shape`, [0, 0, ...sizes])], to);
    let prepared = input;
    if (headNorms) {
      const normed = this.norm(
        reshape(input, `${input}/heads`, [heads, headSize]),
        normName,
        headSize,
      );
      prepared = reshape(normed, `${input}/normed`, [heads * headSize]);
    }
    if (this.fusesRotary) return prepared;
    return graph.node(
      'com.microsoft:RotaryEmbedding',
      [prepared, 'position_ids', 'cos', 'sin'],
      `${input}/rotated`,
    );
  }

  /** One multiplication for the named projections, each with its number of outputs. */
  private async linear(
    input: string,
    outputs: Record<string, number>,
    inputSize: number,
  ): Promise<string> {
    const projections = Object.entries(outputs);
    const stack = (suffix: string, ...rest: number[]): Promise<Weight> =>
      stackWeights(
        this.blobs,
        projections.map(([name, size]) => this.take(`${name}.${suffix}`, [size, ...rest])),
      );
    const [name] = at(projections, 0);
    const isBiased = this.architecture.biased.some((part) => name.includes(part));
    const bias = isBiased && this.unused.has(`${name}.bias`) ? await stack('bias') : undefined;
    return this.graph.linear(input, name, await stack('weight', inputSize), bias);
  }

  private norm(input: string, name: string, size: number): string {
    const inputs = [input, this.vector(`${name}.weight`, size)];
    const { epsilon } = this.architecture;
    return this.graph.node('SimplifiedLayerNormalization', inputs, name, { axis: -1n, epsilon });
  }

  private vector(name: string, size: number): string {
    return this.graph.floats(name, this.take(name, [size]));
  }

  private take(name: string, shape: readonly (number | null)[]): Weight {
    const weight = this.unused.get(name);
    this.unused.delete(name);
    const fits = shape.every((size, axis) => size === null || size === weight?.shape[axis]);
    if (weight?.shape.length === shape.length && fits) return weight;
    const found = weight ? `has the shape [${weight.shape.join(', ')}]` : 'is missing';
    throw new StagecoachError(
      'file_damaged',
      `The tensor "${name}" ${found}; config.json calls for [${shape.map((size) => size ?? 'vocabulary').join(', ')}].`,
      'Check that config.json and all the safetensors files belong to the same model.',
    );
  }

  private refuseLeftovers(): void {
    // Old checkpoints store the rotary frequencies, which follow from the config.
    const leftover = [...this.unused.keys()].find((name) => !name.endsWith('.inv_freq'));
    if (leftover === undefined) return;
    throw new StagecoachError(
      'architecture_unsupported',
      `The checkpoint has a tensor "${leftover}" that its config.json does not call for.`,
      'Check that both belong to the same model, or add an ONNX export of it instead.',
    );
  }
}
