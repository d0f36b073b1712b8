import type { ReactNode } from 'react';
import { formatSize } from '../../shared/sizes.ts';
import type { ModelSummary, RouteStatus, Status } from '../../shared/status.ts';
import { counted } from '../parts/words.ts';

export function routeOf(
  model: Pick<ModelSummary, 'name'>,
  { routes }: Status,
): RouteStatus | undefined {
  return routes.find((route) => route.model === model.name);
}

function describeModel({ tasks, stages, layers }: ModelSummary): string {
  if (layers !== null) return `Language model · ${counted(layers, 'layer')}`;
  if (stages.length > 0) return `Stage graph · ${counted(stages.length, 'stage')}`;
  return tasks.includes('feature-extraction') ? 'Text encoder' : 'Graph';
}

export function ModelFacts({ model }: { model: ModelSummary }): ReactNode {
  return (
    <span className="muted">
      {describeModel(model)} · {formatSize(model.bytes)} ·{' '}
      {model.borrowed ? 'From the network' : model.private ? 'Private' : 'Shared'}
    </span>
  );
}

export function LoadState({ route }: { route: RouteStatus | undefined }): ReactNode {
  if (!route) return <span className="dot muted">Not loaded</span>;
  if (route.state === 'loading') return <span className="dot busy">Loading</span>;
  return <span className="dot good">Loaded</span>;
}
