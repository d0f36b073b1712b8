// The form in which the owner says, once, what a bare graph does.
import { useId, useRef, useState, type ReactNode } from 'react';
import { StagecoachError } from '../../shared/errors.ts';
import { parseLabels } from '../../shared/labels.ts';
import { MIB } from '../../shared/sizes.ts';
import type { ModelSummary } from '../../shared/status.ts';
import { taskSettingsSchema, type TaskSettings } from '../../shared/task-settings.ts';
import { describeTensor } from '../../shared/tensor.ts';
import { call, desktop } from '../host/bridge.ts';
import { filesOf, pickedByChooser, upload, type PickedEntry } from '../host/picked.ts';
import { useTask, type TaskOptions } from '../host/task.ts';
import { OnceButton } from '../parts/button.tsx';
import { Dialog } from '../parts/dialog.tsx';
import { useDropTarget } from '../parts/drop.tsx';
import { FileButton, Form } from '../parts/inputs.tsx';
import { reveal } from '../parts/reveal.ts';
import { TaskReport } from '../parts/task-report.tsx';
import { useTyped } from '../parts/typed.ts';
import { counted } from '../parts/words.ts';
import type { FormProperties } from './form-parts.tsx';
import { describeTasks } from './names.ts';

const MOST_LABEL_BYTES = 16 * MIB;

type Key = keyof TaskSettings;
/** Each setting as it is typed. An empty one is left to the host. */
type Texts = Partial<Record<Key, string>>;

interface Field {
  readonly label: string;
  /** What an empty field means. */
  readonly blank: string;
  /** Each value's words. Without them, the value is typed. */
  readonly options?: Readonly<Record<string, string>>;
}

const plainly = (values: readonly string[]): Record<string, string> =>
  Object.fromEntries(values.map((value) => [value, value]));

/** Whether a graph takes pictures of any height and width. */
function hasFreeSize({ inputs }: ModelSummary): boolean {
  const free = inputs[0]?.shape?.slice(-3).filter((size) => typeof size !== 'number');
  return (free?.length ?? 0) >= 2;
}

function fieldsOf(model: ModelSummary): Record<Exclude<Key, 'labels'>, Field> {
  const { outputs } = model;
  const { name, resample } = taskSettingsSchema.shape;
  return {
    name: {
      label: 'What it does',
      blank: 'Choose…',
      options: Object.fromEntries(name.options.map((task) => [task, describeTasks([task])])),
    },
    pixels: {
      label: 'The pixel values that it was trained on',
      blank: 'Choose…',
      options: {
        imagenet: 'ImageNet’s mean and deviation, as in PyTorch',
        '0..1': 'From 0 to 1',
        '-1..1': 'From −1 to 1',
        '0..255': 'From 0 to 255',
      },
    },
    size: {
      label: 'Size of its pictures, as 224 or 640x480',
      blank: hasFreeSize(model) ? '' : 'The graph’s own',
    },
    mean: { label: 'Mean of each colour', blank: 'As the pixel values say' },
    std: { label: 'Deviation of each colour', blank: 'As the pixel values say' },
    crop_pct: { label: 'Share of the middle to keep, as 0.875', blank: 'All, stretched to fit' },
    resample: {
      label: 'Filter for resizing',
      blank: 'Default',
      options: plainly(resample.unwrap().options),
    },
    channels: {
      label: 'Order of the colours',
      blank: 'Default',
      options: { rgb: 'RGB', bgr: 'BGR' },
    },
    output: {
      label: 'Output to read',
      blank: 'Default',
      options: plainly(outputs.map((one) => one.name)),
    },
    pooling: {
      label: 'How its tokens become one embedding',
      blank: 'Default',
      options: { mean: 'Their mean', first: 'The first', last: 'The last', max: 'Their maximum' },
    },
    max_tokens: { label: 'Most tokens that it reads', blank: 'As its files say' },
    activation: {
      label: 'What turns it into scores',
      blank: 'Default',
      options: { softmax: 'Softmax', sigmoid: 'Sigmoid', none: 'Nothing: they are scores already' },
    },
  };
}

const takesPictures = (task = ''): boolean => /^(image|object)-/.test(task);
const hasLabels = (task = ''): boolean => /-(classification|detection)$/.test(task);

/** The settings that a task has: those that most owners need, and the rest. */
function keysOf(task: string | undefined): Record<'usual' | 'rare', Exclude<Key, 'labels'>[]> {
  if (!task) return { usual: ['name'], rare: [] };
  if (task === 'feature-extraction') return { usual: ['name', 'pooling'], rare: ['max_tokens'] };
  if (!takesPictures(task))
    return { usual: ['name'], rare: ['max_tokens', 'output', 'activation'] };
  return {
    usual: ['name', 'pixels', 'size'],
    rare: ['mean', 'std', 'crop_pct', 'resample', 'channels', 'output', 'activation'],
  };
}

function textsOf(settings: Partial<TaskSettings> = {}): Texts {
  const textOf = (key: string, value: unknown): string =>
    [value].flat().join(key === 'labels' ? '\n' : ', ');
  return Object.fromEntries(
    Object.entries(settings).map(([key, value]) => [key, textOf(key, value)]),
  );
}

function valueOf(key: Key, text: string): unknown {
  if (key === 'size') return text.replace(/\s*[x×*,]\s*/i, 'x');
  if (key === 'max_tokens') return Number(text);
  if (key === 'crop_pct') return Number(text.replace(',', '.'));
  if (key !== 'mean' && key !== 'std') return text;
  const numbers = text
    .split(/[\s,;[\]()]+/)
    .filter(Boolean)
    .map(Number);
  return numbers.length === 1 ? numbers[0] : numbers;
}

function settingsOf(model: ModelSummary, texts: Texts): TaskSettings {
  const { usual, rare } = keysOf(texts.name);
  const given: Partial<Record<Key, unknown>> = {};
  for (const key of [...usual, ...rare]) {
    const text = texts[key]?.trim();
    if (!text) continue;
    const { data, error } = taskSettingsSchema.shape[key].safeParse(valueOf(key, text));
    if (error) {
      const message = `“${fieldsOf(model)[key].label}” can’t be "${text}": ${error.issues[0]?.message ?? ''}.`;
      throw new StagecoachError('invalid_request', message, 'Correct it, or leave it empty.');
    }
    given[key] = data;
  }
  if (hasLabels(texts.name) && texts.labels?.trim())
    given.labels = parseLabels(texts.labels, 'Labels');
  return given as TaskSettings;
}

async function readLabels(file: File): Promise<string[]> {
  // Unlike file.text(), a FileReader reads Notepad's UTF-16 too.
  const reader = new FileReader();
  reader.readAsText(file.slice(0, MOST_LABEL_BYTES));
  await new Promise((resolve) => (reader.onloadend = resolve));
  const text = reader.result;
  if (typeof text === 'string' && file.size <= MOST_LABEL_BYTES && !/[\0\uFFFD]/.test(text))
    return parseLabels(text, file.name);
  const remedy = 'Choose a .txt or .json file of at most 16 MiB, saved as UTF-8.';
  throw new StagecoachError('config_unreadable', `"${file.name}" can’t be read as text.`, remedy);
}

/** A browser sends the folder's settings and vocabulary, and not its weights. */
async function sourceOf(folder: PickedEntry, options: TaskOptions): Promise<string> {
  if (desktop) return folder.path;
  const files = (await filesOf([folder]))
    .filter(({ file }) => /\.(json|txt|model)$/i.test(file.name))
    .map(({ file, relativePath }) => ({
      file,
      relativePath: relativePath.slice(folder.name.length),
    }));
  if (files.length > 0) return upload(files, options);
  const remedy = 'Choose the folder that has the model’s tokenizer.json.';
  throw new StagecoachError('file_unreadable', `"${folder.name}" has no tokenizer.`, remedy);
}

function SayTaskDialog({ model, onClose }: FormProperties & { onClose: () => void }): ReactNode {
  const formId = useId();
  const { state, isRunning, start } = useTask();
  const [json, setJson] = useTyped(
    `${model.id}/task`,
    JSON.stringify(textsOf(model.task_settings)),
  );
  const texts = JSON.parse(json) as Texts;
  const set = (key: Key, text: string): void => setJson(JSON.stringify({ ...texts, [key]: text }));
  const [folder, setFolder] = useState<PickedEntry>();
  const isOfText = Boolean(texts.name) && !takesPictures(texts.name);
  const loadLabels = ([file]: readonly File[]): void => {
    if (file) start(async () => set('labels', (await readLabels(file)).join('\n')));
  };
  const body = useRef<HTMLDivElement>(null);
  useDropTarget(
    {
      title: 'Drop the labels',
      hint: 'A .txt or .json file that lists the classes.',
      takesAll: true,
      onDrop({ loose }) {
        loadLabels(loose);
        return true;
      },
    },
    body,
  );
  const say = (taskOf: () => TaskSettings | null): void =>
    start(async (options) => {
      const task = taskOf();
      const files = task && isOfText && folder ? await sourceOf(folder, options) : undefined;
      await call('set_task', { model: model.name, task, files }, options);
      onClose();
    });
  const fieldOf = (key: Exclude<Key, 'labels'>): ReactNode => {
    const { label, blank, options } = fieldsOf(model)[key];
    const control = {
      'aria-label': label,
      required: key === 'size' ? hasFreeSize(model) : key === 'pixels' && !texts.mean && !texts.std,
      value: texts[key] ?? '',
      onChange: ({ target }: { target: { value: string } }) => set(key, target.value),
    };
    return (
      <label key={key} className="field">
        {label}
        {options ? (
          <select {...control} data-autofocus={key === 'name' || undefined}>
            {[['', blank], ...Object.entries(options)].map(([value, words]) => (
              <option key={value} value={value}>
                {words}
              </option>
            ))}
          </select>
        ) : (
          <input {...control} placeholder={blank} spellCheck={false} />
        )}
      </label>
    );
  };
  const { usual, rare } = keysOf(texts.name);
  const actions = (
    <>
      {model.task_settings && (
        <OnceButton isBusy={isRunning} onClick={() => say(() => null)}>
          Forget its task
        </OnceButton>
      )}
      <button onClick={onClose}>Cancel</button>
      <button className="primary" form={formId} disabled={!texts.name} aria-disabled={isRunning}>
        Save
      </button>
    </>
  );
  const save = (): void => {
    if (!isRunning) say(() => settingsOf(model, texts));
  };
  return (
    <Dialog title={`The task of ${model.name}`} onClose={onClose} actions={actions}>
      <div ref={body}>
        <Form id={formId} className="stack say-task" onSubmit={save}>
          <p className="small muted">
            It takes{' '}
            <code>
              {model.inputs.map((port) => `${port.name} ${describeTensor(port)}`).join(', ')}
            </code>
            , and gives{' '}
            <code>
              {model.outputs.map((port) => `${port.name} ${describeTensor(port)}`).join(', ')}
            </code>
            .
          </p>
          {usual.map(fieldOf)}
          {isOfText && (
            <div className="row wrap">
              <FileButton
                label="Choose the tokenizer’s folder…"
                picks="folder"
                onPick={(files) => setFolder(pickedByChooser(files).entries[0])}
              />
              <span className="small muted">
                {folder?.name ??
                  (model.task?.takes === 'text'
                    ? 'It keeps the one that it has'
                    : 'The one with its tokenizer.json')}
              </span>
            </div>
          )}
          {hasLabels(texts.name) && (
            <div className="stack tight">
              <label className="field">
                Labels, one to a line, in the order of its classes
                <textarea
                  value={texts.labels ?? ''}
                  placeholder={
                    model.task?.label_count
                      ? `It keeps its ${counted(model.task.label_count, 'label')}`
                      : 'Without them, the classes are numbered'
                  }
                  onChange={({ target }) => set('labels', target.value)}
                />
              </label>
              <div>
                <FileButton label="Read them from a file…" picks="file" onPick={loadLabels} />
              </div>
            </div>
          )}
          {rare.length > 0 && (
            <details>
              <summary>More settings</summary>
              <div className="stack outputs">{rare.map(fieldOf)}</div>
            </details>
          )}
          <div key={state.phase} ref={state.phase === 'failed' ? reveal : undefined}>
            <TaskReport state={state} doing="Checking" />
          </div>
        </Form>
      </div>
    </Dialog>
  );
}

export function SayTaskButton({ model }: FormProperties): ReactNode {
  const [isOpen, setOpen] = useState(false);
  return (
    <>
      <button onClick={() => setOpen(true)}>
        {model.task ? 'Change its task' : 'Say its task'}
      </button>
      {isOpen && <SayTaskDialog model={model} onClose={() => setOpen(false)} />}
    </>
  );
}
