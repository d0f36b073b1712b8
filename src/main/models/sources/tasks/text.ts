// Reads the tasks that score a text, a pair of texts, or each token.
import { z } from 'zod';
import type { TensorInfo } from '../../../../shared/tensor.ts';
import type { Scoring } from '../../tasks/text.ts';
import { labelsOf } from './labels.ts';
import { outputOf, Unserved, type Clues, type TaskReader } from './reader.ts';
import { checkTextInputs, readTextInput } from './text-input.ts';

const name = z.string().optional().catch(undefined);
const configSchema = z.object({
  problem_type: name,
  id2label: z.record(z.string(), z.unknown()).optional().catch(undefined),
  sentence_transformers: z.object({ activation_fn: name }).optional().catch(undefined),
  sbert_ce_default_activation_function: name,
});
/** Newer versions of sentence-transformers write this file for a cross-encoder too. */
const savedSchema = z
  .object({ model_type: name, activation_fn: name, default_prompt_name: name })
  .catch({});
const modulesSchema = z.array(z.object({ type: z.string() })).catch([]);

const takesText = ({ inputs }: Clues): boolean => inputs.some((port) => port.name === 'input_ids');
const scoresTexts = (clues: Clues): boolean =>
  clues.architecture.endsWith('ForSequenceClassification') && takesText(clues);

function logitsOf(clues: Clues, ranks: readonly number[]): TensorInfo {
  checkTextInputs(clues.inputs);
  const output = outputOf(clues, ['logits']);
  if (output.shape && !ranks.includes(output.shape.length)) {
    const what = ranks.includes(3) ? 'each token' : 'the whole text';
    throw new Unserved(`its output "${output.name}" does not have scores for ${what}`);
  }
  return output;
}

/** The owner's choice; or the model's earlier one, if its task stays and no config comes to say otherwise. */
function settledScoring({ said, earlier, withdrawn, architecture }: Clues): Scoring | undefined {
  if (withdrawn?.includes('activation')) return undefined;
  const stays = earlier && 'name' in earlier && earlier.name === said?.name && architecture === '';
  return said?.activation ?? (stays && 'activation' in earlier ? earlier.activation : undefined);
}

async function crossEncoderOf({ job, file, config }: Clues): Promise<z.infer<typeof savedSchema>> {
  const saved = await job.files.jsonNear(file, 'config_sentence_transformers.json');
  const own = savedSchema.parse(saved);
  const old = configSchema.parse(config);
  const activation =
    own.activation_fn ??
    old.sentence_transformers?.activation_fn ??
    old.sbert_ce_default_activation_function;
  return { ...own, activation_fn: activation };
}

/**
 * A model with one score is a cross-encoder, unless it names that score or was trained as transformers'
 * own classifier, as those that rate a text's quality are.
 */
async function isRanker(clues: Clues): Promise<boolean> {
  if (!scoresTexts(clues)) return false;
  const { id2label = {}, problem_type: problem } = configSchema.parse(clues.config);
  const labels = Object.values(id2label);
  if (labels.length !== 1) return false;
  const saved = await crossEncoderOf(clues);
  if (saved.activation_fn !== undefined || saved.model_type === 'CrossEncoder') return true;
  return labels[0] === 'LABEL_0' && problem === undefined;
}

export const textRanking: TaskReader = {
  name: 'text-ranking',
  recognizes: isRanker,
  async read(clues) {
    const { name: output, shape } = logitsOf(clues, [1, 2]);
    if (typeof shape?.[1] === 'number' && shape[1] !== 1)
      throw new Unserved(`its graph gives ${shape[1]} scores for a pair, and not one`);
    const saved = await crossEncoderOf(clues);
    const [, module] = modulesSchema.parse(
      await clues.job.files.jsonNear(clues.file, 'modules.json'),
    );
    if (module) throw new Unserved(`Stagecoach doesn't have its ${module.type} module`);
    if (saved.default_prompt_name !== undefined)
      throw new Unserved("Stagecoach doesn't put a cross-encoder's prompt before its queries");
    const named = saved.activation_fn?.replace(/^torch\.nn\.(.*\.)?/, '') ?? 'Sigmoid';
    const activation =
      settledScoring(clues) ??
      new Map<string, Scoring>([
        ['Sigmoid', 'sigmoid'],
        ['Identity', 'none'],
      ]).get(named);
    if (!activation) throw new Unserved(`Stagecoach doesn't have its activation, ${named}`);
    return { name: 'text-ranking', ...(await readTextInput(clues)), output, activation };
  },
};

/** As transformers' pipelines choose it. */
export function scoringOf(clues: Clues, labels: readonly string[]): Scoring {
  const { config } = clues;
  const settled = settledScoring(clues);
  if (settled) return settled;
  if (config.problem_type === 'regression') return 'none';
  const isEachApart = config.problem_type === 'multi_label_classification' || labels.length === 1;
  return isEachApart ? 'sigmoid' : 'softmax';
}

export const textClassification: TaskReader = {
  name: 'text-classification',
  recognizes: async (clues) => scoresTexts(clues) && !(await isRanker(clues)),
  async read(clues) {
    const { name: output, shape } = logitsOf(clues, [1, 2]);
    const labels = await labelsOf(clues, shape?.length === 1 ? 1 : shape?.[1]);
    const activation = scoringOf(clues, labels);
    const input = await readTextInput(clues);
    return { name: 'text-classification', ...input, output, labels, activation };
  },
};

export const tokenClassification: TaskReader = {
  name: 'token-classification',
  recognizes: (clues) => clues.architecture.endsWith('ForTokenClassification') && takesText(clues),
  async read(clues) {
    const { name: output, shape } = logitsOf(clues, [3]);
    const labels = await labelsOf(clues, shape?.[2]);
    return { name: 'token-classification', ...(await readTextInput(clues)), output, labels };
  },
};
