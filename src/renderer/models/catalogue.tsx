import { useEffect, useState, type ReactNode } from 'react';
import { asStagecoachError, type ErrorBody } from '../../shared/errors.ts';
import { formatSize } from '../../shared/sizes.ts';
import type { CatalogueEntry, Status } from '../../shared/status.ts';
import { call } from '../host/bridge.ts';
import { Card } from '../parts/layout.tsx';
import { Table, type Column } from '../parts/table.tsx';
import { ErrorNotice } from '../parts/task-report.tsx';
import { addSource, useImports } from './imports.ts';

const STARTER_MODEL = 'HuggingFaceTB/SmolLM2-135M-Instruct';

export const STARTER_DESCRIPTION =
  'SmolLM2 135M is a small model to chat with: about 260 MiB, from Hugging Face.';

const FITS = {
  this_pc: <span className="dot good">This PC</span>,
  network: <span className="dot busy">The network</span>,
  nowhere: <span className="dot muted">Needs more memory</span>,
};

function GetButton({ entry, status }: { entry: CatalogueEntry; status: Status }): ReactNode {
  const isFetching = useImports(({ tasks }) => tasks.get(entry.source)?.phase === 'running');
  if (status.models.some((model) => (model.first_name ?? model.name) === entry.name))
    return <span className="muted">Added</span>;
  return (
    <button
      className="small"
      aria-label={`Get ${entry.name}`}
      disabled={isFetching}
      onClick={() => {
        addSource(entry.source);
        // The progress is at the top of the screen.
        document.querySelector('main')?.scrollTo({ top: 0 });
      }}
    >
      {isFetching ? 'Fetching…' : 'Get'}
    </button>
  );
}

export function Catalogue({ status }: { status: Status }): ReactNode {
  const [found, setFound] = useState<CatalogueEntry[] | ErrorBody>([]);
  const capacity = JSON.stringify([
    status.settings,
    status.peers.map((peer) => peer.contributing && peer.free_bytes),
  ]);
  useEffect(() => {
    const outdated = new AbortController();
    const { signal } = outdated;
    call('catalogue', {}, { signal }).then(setFound, (error: unknown) => {
      if (!signal.aborted) setFound(asStagecoachError(error).toBody());
    });
    return () => outdated.abort();
  }, [capacity]);

  const columns: Column<CatalogueEntry>[] = [
    { title: 'Model', cell: ({ name }) => <strong>{name}</strong> },
    { title: 'Fits', cell: ({ fits }) => FITS[fits] },
    { title: 'Memory', isNumber: true, cell: (entry) => formatSize(entry.memory_bytes) },
    { title: 'Download', isNumber: true, cell: (entry) => formatSize(entry.download_bytes) },
    { title: 'Disk', isNumber: true, cell: (entry) => formatSize(entry.stored_bytes) },
    {
      title: 'Add',
      isNumber: true,
      isUntitled: true,
      cell: (entry) => <GetButton entry={entry} status={status} />,
    },
  ];
  return (
    <Card title="Chat models on Hugging Face">
      {!Array.isArray(found) ? (
        <ErrorNotice error={found} />
      ) : (
        <Table columns={columns} rows={found} whenEmpty="Working out what fits…" />
      )}
    </Card>
  );
}

export function StarterButton(): ReactNode {
  const isFetching = useImports(({ tasks }) => tasks.get(STARTER_MODEL)?.phase === 'running');
  return (
    <button className="primary" disabled={isFetching} onClick={() => addSource(STARTER_MODEL)}>
      Get the starter model
    </button>
  );
}

export function StarterOffer(): ReactNode {
  return (
    <div className="row">
      <p className="grow muted">{STARTER_DESCRIPTION}</p>
      <StarterButton />
    </div>
  );
}
