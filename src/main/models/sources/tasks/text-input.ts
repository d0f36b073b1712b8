// What every task on texts needs of a graph and its files: ports that take tokens, and a tokenizer.
import { z } from 'zod';
import type { TensorInfo } from '../../../../shared/tensor.ts';
import type { TextFiles } from '../../manifest.ts';
import { hasTokenizer, storeTokenizer } from '../language-files.ts';
import { Unserved, type Clues } from './reader.ts';

const TEXT_INPUTS = ['input_ids', 'attention_mask', 'token_type_ids', 'position_ids'];
const USUAL_MAX_TOKENS = 512;
/** These count positions from 2, so their tables hold two tokens fewer than they have rows. */
const FROM_TWO = /^((xlm-)?roberta(-.*)?|camembert|mpnet|longformer)$/;

/** transformers writes 1e30 for a tokenizer without a limit, and -1 for a model without one. */
const limit = z.int().positive().optional().catch(undefined);
const limitsSchema = z
  .object({
    model_max_length: limit,
    max_len: limit,
    max_position_embeddings: limit,
    n_positions: limit,
    model_type: z.string().catch(''),
  })
  .catch({ model_type: '' });

export function checkTextInputs(inputs: readonly TensorInfo[]): void {
  const other = inputs.find(({ name, optional }) => !optional && !TEXT_INPUTS.includes(name));
  if (other) throw new Unserved(`its graph takes "${other.name}" besides the text`);
  if (!inputs.some(({ name }) => name === 'input_ids'))
    throw new Unserved('its graph takes no "input_ids"');
}

/** Stores the tokenizer, and finds how many tokens the model reads. `stated` goes before the tokenizer's limit. */
export async function readTextInput(
  { job, file, inputs, config, said, earlier, withdrawn }: Clues,
  stated?: number,
): Promise<TextFiles & { max_tokens: number }> {
  const known = earlier && 'tokenizer' in earlier && 'max_tokens' in earlier ? earlier : undefined;
  const files = (await hasTokenizer(job.files, file)) ? await storeTokenizer(job, file) : known;
  if (!files) throw new Unserved('no tokenizer.json lies beside it or one folder up');
  const { tokenizer, tokenizer_config } = files;
  const own = limitsSchema.parse(await job.files.jsonNear(file, 'tokenizer_config.json'));
  const model = limitsSchema.parse(config);
  const positions = model.max_position_embeddings;
  const fixed = inputs.find(({ name }) => name === 'input_ids')?.shape?.[1];
  const kept = withdrawn?.includes('max_tokens') ? undefined : known?.max_tokens;
  const limits = [
    typeof fixed === 'number' ? fixed : undefined,
    said?.max_tokens ?? stated ?? own.model_max_length ?? own.max_len ?? kept,
    positions && Math.max(1, positions - (FROM_TWO.test(model.model_type) ? 2 : 0)),
  ].filter((value) => value !== undefined);
  const most = limits.length > 0 ? Math.min(...limits) : (model.n_positions ?? USUAL_MAX_TOKENS);
  return { tokenizer, tokenizer_config, max_tokens: most };
}
