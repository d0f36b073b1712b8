// Qwen3.5's tower is a ViT that takes a picture at about its own size. It has learned positions, which
// are interpolated to that size, and rotary ones. An MLP makes one token of each square of patches.
import { z } from 'zod';
import type { RotaryAxes } from '../../../../shared/decoder/pictures.ts';
import { ACTIVATIONS, attendToAll, layerNorm, plainMlp } from '../../layers/encoder.ts';
import { add, split, type Value } from '../../layers/graph.ts';
import { linear } from '../../layers/linear.ts';
import {
  axialRotary,
  cast,
  compute,
  indexOf,
  numbers,
  positionTable,
  reshaped,
  type Patches,
} from '../../layers/patches.ts';
import { frequenciesOf } from '../../layers/rotary.ts';
import { allowOnly, unsupported, type Config as Text } from '../family.ts';
import { rotaryOf } from '../rope.ts';
import { activationOf } from '../stateless.ts';
import {
  coloursOf,
  layerCount,
  normalizingOf,
  read,
  side,
  towerWidth,
  usualSettingsOf,
  type TowerForm,
} from './tower.ts';

const EPSILON = 1e-6;
const sectionsSchema = z.array(z.int().nonnegative()).min(3).default([11, 11, 10]);

const visionSchema = z.object({
  depth: layerCount.default(27),
  hidden_size: towerWidth.default(1152),
  hidden_act: z.string().default('gelu_pytorch_tanh'),
  intermediate_size: towerWidth.default(4304),
  num_heads: towerWidth.default(16),
  in_channels: z.int().nullish(),
  patch_size: side.default(16),
  spatial_merge_size: side.default(2),
  temporal_patch_size: side.default(2),
  num_position_embeddings: towerWidth.default(2304),
  deepstack_visual_indexes: z.array(z.int()).nullish(),
  rope_parameters: z.object({ rope_theta: z.number().positive().nullish() }).nullish(),
  // Not transformers' settings. llama.cpp has a matrix for each frame, and Ollama three for attention.
  splits_frames: z.boolean().default(false),
  splits_qkv: z.boolean().default(false),
});
type Config = z.infer<typeof visionSchema>;

const pixels = z.int().positive().nullish();
const sizeSchema = z.object({
  size: z.object({ shortest_edge: pixels, longest_edge: pixels }).nullish(),
  min_pixels: pixels,
  max_pixels: pixels,
});

export const qwen3_5Tower: TowerForm<Text> = {
  names: [
    [/^(model\.)?(language_model\.)?visual\./, ''],
    [/^blocks\./, 'layers.'],
    [/^patch_embed(\.proj)?\./, 'patch_embd.'],
    ['patch_embd.weight.1', 'patch_embd_1.weight'],
    [/^pos_embed\./, 'position_embd.'],
    ['merger.norm.', 'post_ln.'],
    ['merger.linear_fc1.', 'mm.0.'],
    ['merger.linear_fc2.', 'mm.2.'],
    ['.attn.qkv.', '.attn_qkv.'],
    ['.attn.proj.', '.attn_out.'],
    ['.mlp.linear_fc1.', '.ffn_up.'],
    ['.mlp.linear_fc2.', '.ffn_down.'],
    [/\.norm([12])\./, '.ln$1.'],
  ],
  projectors: ['qwen3vl_merger'],
  filesOf(projector) {
    const usual = usualSettingsOf(projector);
    const vision_config = {
      ...usual,
      depth: usual.num_hidden_layers,
      num_heads: usual.num_attention_heads,
      spatial_merge_size: projector.get('spatial_merge_size'),
      num_position_embeddings: projector.shapeOf('position_embd.weight')?.[0],
      splits_frames: projector.shapeOf('patch_embd_1.weight') !== undefined,
      splits_qkv: projector.shapeOf('layers.0.attn_q.weight') !== undefined,
    };
    const mrope_section = ['rope.dimension_sections', 'rope.mrope_section', 'mrope_sections']
      .map((key) => projector.ofText(key))
      .find(Boolean);
    return { config: { vision_config, mrope_section }, processor: normalizingOf(projector) };
  },
  build(files, text) {
    const config = read(visionSchema, files.config.vision_config);
    allowOnly('vision_config.in_channels', config.in_channels, 3);
    allowOnly('vision_config.deepstack_visual_indexes', config.deepstack_visual_indexes?.[0]);
    if (config.hidden_size % (4 * config.num_heads) !== 0)
      throw unsupported(
        'vision_config.num_heads',
        config.num_heads,
        'only heads of four equal parts',
      );
    const { size, ...older } = read(sizeSchema, files.processor, 'preprocessor_config.json');
    const rope = text.rope_scaling?.mrope_section ?? text.rope_parameters?.mrope_section;
    const [begin, end] = ['<|vision_start|>', '<|vision_end|>'];
    return {
      patching: {
        fit: {
          kind: 'nearest',
          least_pixels: older.min_pixels ?? size?.shortest_edge ?? 256 ** 2,
          most_pixels: older.max_pixels ?? size?.longest_edge ?? 4096 ** 2,
        },
        patch: config.patch_size,
        merge: config.spatial_merge_size,
        channels_last: false,
        ...coloursOf(files.processor, { filter: 'bicubic', normalizes: true }),
      },
      text: { placeholder: `${begin}<|image_pad|>${end}`, begin, end, margin: '' },
      rotary: axesOf(text, read(sectionsSchema, rope ?? files.config.mrope_section)),
      describe: (patches) => describe(patches, config, text.hidden_size),
    };
  },
};

/** The three axes take turns along the pairs, until those of the rows and the columns have had their number. */
function axesOf(text: Text, sections: readonly number[]): RotaryAxes {
  const rotary = rotaryOf(text, text.head_dim ?? 256, { rotatedShare: 0.25 });
  if (rotary.long) throw unsupported('rope_type', 'longrope', 'it only for text');
  return frequenciesOf(rotary).map((frequency, pair) => ({
    frequency,
    axis: pair < 3 * (sections[pair % 3] ?? 0) ? pair % 3 : 0,
  }));
}

function describe(patches: Patches, config: Config, textWidth: number): Value {
  const { hidden_size: width, num_heads: heads } = config;
  const activation = activationOf('vision_config.hidden_act', config.hidden_act);
  const theta = config.rope_parameters?.rope_theta ?? 10_000;
  const turn = axialRotary(patches, { size: width / heads, theta, pairsQuarters: false }, [
    ...(['rows', 'columns', 'rows', 'columns'] as const),
  ]);
  const embedded = add(projected(patches, config), interpolated(patches, config), 'embedded');
  const hidden = embedded.graph.layers(embedded, config.depth, (x) => {
    const normed = layerNorm(x, 'ln1', EPSILON);
    const project = (name: string, count = 1): Value =>
      linear(normed, `attn_${name}`, count * width, { bias: true });
    const [query, key, value] = config.splits_qkv
      ? [project('q'), project('k'), project('v')]
      : split(project('qkv', 3), [width, width, width]);
    const attended = attendToAll([turn(query), turn(key), value], { heads });
    const stream = add(x, linear(attended, 'attn_out', width, { bias: true }), 'residual');
    const inner = layerNorm(stream, 'ln2', EPSILON);
    const mlp = plainMlp(inner, ['ffn_up', 'ffn_down'], config.intermediate_size, activation);
    return add(stream, mlp, 'output');
  });
  const normed = layerNorm(hidden, 'post_ln', EPSILON);
  const merged = reshaped(normed, [1, -1, patches.perToken * width], 'merged');
  const inner = ACTIVATIONS.gelu(linear(merged, 'mm.0', merged.width, { bias: true }));
  return linear(inner, 'mm.2', textWidth, { bias: true });
}

/** The tower takes frames of a video, and a picture counts as several equal ones. */
function projected({ pixels }: Patches, config: Config): Value {
  const { hidden_size: width, temporal_patch_size: frames } = config;
  const first = (input: Value): Value =>
    linear(input, 'patch_embd', width, { bias: true, precision: 'exact' });
  if (config.splits_frames)
    return add(
      first(pixels),
      linear(pixels, 'patch_embd_1', width, { precision: 'exact' }),
      'frames',
    );
  const colours = reshaped(pixels, [1, -1, 3, pixels.width / 3], 'colours');
  const repeated = compute('Concat', colours, new Array<Value>(frames - 1).fill(colours), {
    axis: -1n,
  });
  return first(reshaped(repeated, [1, -1, frames * pixels.width], 'frames'));
}

/** The learned positions are a square, which is stretched bilinearly so that its corners meet the picture's. */
function interpolated(patches: Patches, config: Config): Value {
  const { graph } = patches.pixels;
  const count = Math.floor(Math.sqrt(config.num_position_embeddings));
  const lookUp = positionTable(graph, config.num_position_embeddings, config.hidden_size);
  const [one, last] = [numbers(graph, 'float32', 1), numbers(graph, 'float32', count - 1)];
  const neighboursOf = (integers: Value): { index: Value; share: Value }[] => {
    const place = cast(integers, 'float32');
    const furthest = compute('Max', compute('ReduceMax', place), [one]);
    const exact = compute('Div', compute('Mul', place, [last]), [furthest]);
    const below = compute('Floor', exact);
    const next = compute('Add', below, [one]);
    return [
      { index: below, share: compute('Sub', next, [exact]) },
      { index: compute('Min', next, [last]), share: compute('Sub', exact, [below]) },
    ].map(({ index, share }) => ({
      index: cast(index, 'int64'),
      share: reshaped(share, [1, -1, 1], `${share.name}/share`),
    }));
  };
  const columns = neighboursOf(patches.columns);
  return neighboursOf(patches.rows)
    .flatMap((row) =>
      columns.map((column) =>
        compute('Mul', lookUp(indexOf(row.index, count, column.index)), [
          compute('Mul', row.share, [column.share]),
        ]),
      ),
    )
    .reduce((total, part) => compute('Add', total, [part]));
}
