import { memo, useState, type ReactNode } from 'react';
import { encodeNpy, fileStemFor } from '../../shared/tensor-saving.ts';
import { describeTensor, elementCount, type Tensor } from '../../shared/tensor.ts';
import { saveFile } from '../parts/files.ts';
import { Pager } from '../parts/pager.tsx';
import './trial.css';
import { csvOf, positionOf, rowsOf } from './value-text.ts';

const PAGE_VALUES = 1000;

/** All of a result's values, a page at a time, and the buttons that save them. */
export const Output = memo(function Output({ tensor }: { tensor: Tensor }): ReactNode {
  const [wantedPage, setPage] = useState(0);
  const { name, shape } = tensor;
  const count = elementCount(shape);
  const pages = Math.ceil(count / PAGE_VALUES);
  const page = Math.min(wantedPage, Math.max(pages - 1, 0));
  const start = page * PAGE_VALUES;
  const rows = rowsOf(tensor, start, PAGE_VALUES);
  const save = (extension: string, pieces: Iterable<string | Uint8Array>): void =>
    saveFile(`${fileStemFor(name)}.${extension}`, new Blob([...pieces] as BlobPart[]));
  return (
    <div className="output stack tight" role="group" aria-label={`Output ${name}`}>
      <div className="row wrap">
        <span className="grow">
          <strong>{name}</strong> <code className="muted">{describeTensor(tensor)}</code>
        </span>
        <button className="quiet small" onClick={() => save('npy', encodeNpy(tensor))}>
          Save as .npy
        </button>
        <button className="quiet small" onClick={() => save('csv', csvOf(tensor))}>
          Save as .csv
        </button>
      </div>
      <pre key={page} className="code" tabIndex={0}>
        {rows.map((row) => row.join(', ')).join('\n') || 'No values'}
      </pre>
      {pages > 1 && (
        <div className="row small muted">
          <span className="grow">
            From {positionOf(shape, start)} to{' '}
            {positionOf(shape, Math.min(start + PAGE_VALUES, count) - 1)}
          </span>
          <input
            type="range"
            aria-label="Page"
            max={pages - 1}
            value={page}
            onChange={({ target }) => setPage(target.valueAsNumber)}
          />
          <Pager noun="page" index={page} count={pages} onChange={setPage} />
        </div>
      )}
    </div>
  );
});
