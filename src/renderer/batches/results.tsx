import { useEffect, useState, type ReactNode } from 'react';
import { MOST_ITEMS_PER_PAGE, type BatchItem, type BatchSummary } from '../../shared/batches.ts';
import type { Result } from '../../shared/bridge.ts';
import { baseNameOf } from '../../shared/model-sources.ts';
import type { TaskName, TaskResult } from '../../shared/tasks.ts';
import { fileStemFor } from '../../shared/tensor-saving.ts';
import { call } from '../host/bridge.ts';
import { runTask, type TaskOptions, type TaskState } from '../host/task.ts';
import { Dialog } from '../parts/dialog.tsx';
import { saveFile, withoutExtension } from '../parts/files.ts';
import { Segmented } from '../parts/inputs.tsx';
import { Pager } from '../parts/pager.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { TaskReport } from '../parts/task-report.tsx';
import { counted } from '../parts/words.ts';
import { joinPieces, kindOf } from '../tasks/entities.tsx';
import { formatScore, listLabels } from '../tasks/form-parts.tsx';

const ITEMS_PER_PAGE = 50;
const MOST_CHARACTERS = 400;

/** Each task's result as a batch stores it. */
type Stored = { [Name in Exclude<TaskName, 'text-to-speech'>]: TaskResult<Name> } & {
  'text-generation': { generated_text: string };
  'text-to-speech': { file: string };
};

/** A result in a line. The saved file has all of it. */
const GISTS: { [Name in keyof Stored]?: (result: Stored[Name]) => string } = {
  'text-generation': ({ generated_text: text }) => text,
  'text-to-speech': ({ file }) => file,
  'feature-extraction': (vector) =>
    `${counted(vector.length, 'value')}: ${vector.slice(0, 4).map(formatScore).join(', ')}, …`,
  'text-classification': (labels) => listLabels(labels.flat().slice(0, 3)),
  'token-classification': (entities) =>
    joinPieces(entities)
      .map((entity) => `${entity.word} (${kindOf(entity)})`)
      .join(' · ') || 'No entity',
  'image-classification': (labels) => listLabels(labels.slice(0, 3)),
  'object-detection': (found) =>
    listLabels(
      found.map((one) =>
        one.labels?.[0] ? { ...one, label: `${one.label} (${one.labels[0].label})` } : one,
      ),
    ) || 'Nothing was found',
  'automatic-speech-recognition': ({ text }) => text.trim() || 'No speech was heard',
};

function brief(value: unknown): string {
  const text = typeof value === 'string' ? value : JSON.stringify(value);
  return text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}…` : text;
}

function columnsOf(task: string): Column<BatchItem>[] {
  const gistOf = (result: unknown): unknown => {
    try {
      return GISTS[task as keyof Stored]?.(result as never) ?? result;
    } catch {
      // A line of a .jsonl can hold a list of inputs, or ask for a result of another form.
      return result;
    }
  };
  const isOfFiles = /^(image|object|automatic)-/.test(task);
  return [
    {
      title: 'Input',
      cell: ({ input }) => (
        <span title={isOfFiles ? brief(input) : undefined}>
          {isOfFiles && typeof input === 'string' ? baseNameOf(input) : brief(input)}
        </span>
      ),
    },
    {
      title: 'Result',
      cell: (item) =>
        'error' in item ? (
          <span className="warning">
            <strong>Failed.</strong> {item.error.message} {item.error.remedy}
          </span>
        ) : (
          brief(gistOf(item.result))
        ),
    },
  ];
}

/** Up to `count` items from `offset` on. The host may cut a page short for its size. */
async function* pagesOf(
  request: { id: string; offset: number; failed_only?: boolean },
  count: number,
  options: TaskOptions,
): AsyncGenerator<readonly BatchItem[]> {
  const end = request.offset + count;
  for (let offset: number | null = request.offset; offset !== null && offset < end;) {
    const limit = Math.min(end - offset, MOST_ITEMS_PER_PAGE);
    const page: Result<'batch_items'> = await call(
      'batch_items',
      { ...request, offset, limit },
      options,
    );
    yield page.items;
    offset = page.next;
  }
}

/** Saves the results so far, as the command `batch` writes them. */
export async function saveResults(batch: BatchSummary, options: TaskOptions): Promise<void> {
  const pieces: Blob[] = [];
  let count = 0;
  for await (const items of pagesOf({ id: batch.id, offset: 0 }, Infinity, options)) {
    pieces.push(new Blob(items.map((item) => `${JSON.stringify(item)}\n`)));
    count += items.length;
    const progress = { text: 'Collecting the results', fraction: Math.min(count / batch.done, 1) };
    options.onEvent({ type: 'progress', progress });
  }
  saveFile(`${fileStemFor(withoutExtension(batch.title))}-results.jsonl`, new Blob(pieces));
}

type Filter = 'all' | 'failed';

interface Properties {
  readonly batch: BatchSummary;
  readonly first: Filter;
  readonly onClose: () => void;
}

export function ResultsDialog({ batch, first, onClose }: Properties): ReactNode {
  const { id, title, task, done, failed } = batch;
  const [{ filter, page }, setView] = useState({ filter: first, page: 0 });
  const [items, setItems] = useState<readonly BatchItem[]>();
  const [state, setState] = useState<TaskState>({ phase: 'idle' });
  const count = filter === 'failed' ? failed : done;
  const offset = page * ITEMS_PER_PAGE;
  // A page of a running batch is read again until it is full.
  const growth = items?.length === ITEMS_PER_PAGE ? 0 : done;
  useEffect(() => {
    let isCurrent = true;
    const read = async (options: TaskOptions): Promise<void> => {
      const request = { id, offset, failed_only: filter === 'failed' };
      const found: BatchItem[] = [];
      for await (const some of pagesOf(request, ITEMS_PER_PAGE, options)) found.push(...some);
      if (isCurrent) setItems(found);
    };
    void runTask(read, (now) => isCurrent && setState(now));
    return () => void (isCurrent = false);
  }, [id, offset, filter, growth, batch.state]);
  const actions = (
    <>
      <div className="grow">
        <Segmented
          label="Which items"
          options={{ all: 'All', failed: 'Failed' }}
          value={filter}
          onChange={(changed) => setView({ filter: changed, page: 0 })}
        />
      </div>
      <Pager
        noun="page"
        index={page}
        count={Math.ceil(count / ITEMS_PER_PAGE)}
        onChange={(changed) => setView({ filter, page: changed })}
      />
    </>
  );
  return (
    <Dialog title={`Results of ${title}`} isWide onClose={onClose} actions={actions}>
      <TaskReport state={state} />
      {items && (
        <div className="batch-items">
          <Table
            columns={columnsOf(task)}
            rows={items}
            whenEmpty={
              count === 0 && filter === 'failed'
                ? 'No item has failed.'
                : 'These items wait for earlier ones.'
            }
          />
        </div>
      )}
    </Dialog>
  );
}
