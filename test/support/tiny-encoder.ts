import { inlineTensor } from '../../src/main/models/nodes.ts';
import { makeNode, onnx, randomTensor } from './graphs.ts';
import { safetensors, tinyCheckpoint } from './tiny-checkpoint.ts';

export const TABLE = randomTensor('table', [260, 4]);

/** An encoder whose state for each token, which is a byte, is that token's row of a table. */
export const tableEncoder = (length: string | number = 'tokens') =>
  onnx(
    { input_ids: ['int64', ['batch', length]] },
    { last_hidden_state: ['float32', ['batch', length, 4]] },
    [makeNode('Gather', ['table', 'input_ids'], ['last_hidden_state'])],
    [inlineTensor(TABLE)],
  );

/** Its files as a sentence-transformers model, whose Dense module sums the mean's values. */
export const denseEncoder = () => ({
  'onnx/model.onnx': tableEncoder(),
  'tokenizer.json': tinyCheckpoint()['tokenizer.json'],
  'modules.json': ['Transformer', 'Pooling', 'Dense'].map((type, index) => ({
    path: index === 0 ? '' : `${index}_${type}`,
    type: `sentence_transformers.models.${type}`,
  })),
  '1_Pooling/config.json': { pooling_mode: 'mean' },
  '2_Dense/config.json': {
    in_features: 4,
    out_features: 1,
    bias: false,
    activation_function: 'torch.nn.modules.linear.Identity',
  },
  '2_Dense/model.safetensors': safetensors({
    'linear.weight': { shape: [1, 4], values: new Float32Array(4).fill(1) },
  }),
});
