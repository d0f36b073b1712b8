import type { ReactNode } from 'react';
import type { Status } from '../../shared/status.ts';
import { Card, Screen } from '../parts/layout.tsx';
import { askToCreate, askToJoin, WhatPeersSee } from './join-dialog.tsx';
import { Membership } from './membership.tsx';

export const NETWORK_PURPOSE =
  'PCs in a network lend each other idle hardware, and together run models that none holds alone';

export function NetworkScreen({ status }: { status: Status }): ReactNode {
  if (status.network) return <Membership status={status} network={status.network} />;
  return (
    <Screen title="Network" lead={NETWORK_PURPOSE}>
      <div className="columns">
        <Card title="Start one">
          <p className="muted grow">
            This PC becomes the founder, and you get an invite to pass to the other PCs.
          </p>
          <div className="row">
            <button className="primary" onClick={askToCreate}>
              Create a network
            </button>
          </div>
        </Card>
        <Card title="Have an invite?">
          <p className="muted grow">
            Paste the stagecoach:// link that a member gave you. You choose what this PC gives.
          </p>
          <div className="row">
            <button className="primary" onClick={() => askToJoin()}>
              Join a network
            </button>
          </div>
        </Card>
      </div>
      <WhatPeersSee />
      <p className="muted">
        Without a network nothing is lent, and no other PC can reach this one. Links between members
        are encrypted.
      </p>
    </Screen>
  );
}
