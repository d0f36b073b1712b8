import { stringAt, type Runtime } from './library.ts';
import { configure, type SessionWishes } from './session-options.ts';
import { Session } from './session.ts';

export async function openSession(
  runtime: Runtime,
  graph: string | Uint8Array,
  wishes: SessionWishes,
): Promise<Session> {
  const { environment } = runtime;
  const options = runtime.get('CreateSessionOptions');
  const out = new BigUint64Array(1);
  try {
    configure(runtime, options, wishes);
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

export interface AssignedNode {
  readonly provider: string;
  readonly name: string;
  readonly operator: string;
}

/** Which provider took each node, by the runtime's own account. */
export function assignmentOf({ runtime, pointer }: Session): AssignedNode[] {
  return runtime.getList('Session_GetEpGraphAssignmentInfo', pointer).items.flatMap((part) => {
    const provider = stringAt(runtime.get('EpAssignedSubgraph_GetEpName', part));
    return runtime.getList('EpAssignedSubgraph_GetNodes', part).items.map((node) => ({
      provider,
      name: stringAt(runtime.get('EpAssignedNode_GetName', node)),
      operator: stringAt(runtime.get('EpAssignedNode_GetOperatorType', node)),
    }));
  });
}
