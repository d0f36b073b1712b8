import type { ReactNode } from 'react';
import { formatSize } from '../../shared/sizes.ts';
import type { Status } from '../../shared/status.ts';
import { TASK_MODELS } from '../../shared/task-models.ts';
import { Card } from '../parts/layout.tsx';
import { Offer, OfferList } from './offer.tsx';

export function TaskModels({ status }: { status: Status }): ReactNode {
  return (
    <Card title="Models for sound, pictures and documents">
      <OfferList>
        {TASK_MODELS.map(({ source, name, use, licence, downloadBytes }) => (
          <Offer
            key={source}
            source={source}
            title={name}
            added={status.models.some((model) => model.name === name) ? name : null}
            action={['Get', `Get ${name}`]}
          >
            <p className="small muted" title={source}>
              {use} · {formatSize(downloadBytes)} download · {licence} licence
            </p>
          </Offer>
        ))}
      </OfferList>
    </Card>
  );
}
