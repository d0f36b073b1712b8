import type { LoadRequest } from '../../shared/protocol/messages.ts';
import { stringAt, type Runtime } from './library.ts';
import { configure } from './session-options.ts';
import { Session } from './session.ts';

export async function openSession(
  runtime: Runtime,
  graph: string | Uint8Array,
  request: LoadRequest,
): Promise<Session> {
  const { environment } = runtime;
  const options = runtime.get('CreateSessionOptions');
  const out = new BigUint64Array(1);
  try {
    configure(runtime, options, request);
    await (typeof graph === 'string'
      ? runtime.callAsync('CreateSession', environment, graph, options, out)
      : runtime.callAsync(
          'CreateSessionFromArray',
          environment,
          graph,
          graph.length,
          options,
          out,
        ));
  } finally {
    runtime.call('ReleaseSessionOptions', options);
  }
  return new Session(runtime, out[0] ?? 0n);
}

/** How many nodes each provider took, by the runtime's own assignment. */
export function nodeCountsOf({ runtime, pointer }: Session): Record<string, number> {
  const counts: Record<string, number> = {};
  for (const part of runtime.getList('Session_GetEpGraphAssignmentInfo', pointer).items) {
    const provider = stringAt(runtime.get('EpAssignedSubgraph_GetEpName', part));
    const nodes = runtime.getList('EpAssignedSubgraph_GetNodes', part).items;
    counts[provider] = (counts[provider] ?? 0) + nodes.length;
  }
  return counts;
}
