import type { ReactNode } from 'react';
import type { Status } from '../shared/status.ts';
import { ChatScreen } from './chat/chat-screen.tsx';
import { useConnection } from './host/connection.ts';
import { Disconnected } from './host/disconnected.tsx';
import { MemoryScreen } from './memory/memory-screen.tsx';
import { DropZone } from './models/drop-zone.tsx';
import { ModelsScreen } from './models/models-screen.tsx';
import { usePlace, type Screen } from './navigation.ts';
import { NetworkScreen } from './network/network-screen.tsx';
import { Sidebar } from './sidebar.tsx';

const SCREENS: Record<Screen, (properties: { status: Status }) => ReactNode> = {
  models: ModelsScreen,
  chat: ChatScreen,
  memory: MemoryScreen,
  network: NetworkScreen,
};

export function App(): ReactNode {
  const connection = useConnection();
  const { screen, model } = usePlace();
  if (connection.state === 'connecting') return null;
  if (connection.state === 'failed') return <Disconnected error={connection.error} />;
  const Current = SCREENS[screen];
  return (
    <div className="app">
      <Sidebar status={connection.status} />
      <main key={`${screen}/${model ?? ''}`}>
        <Current status={connection.status} />
      </main>
      <DropZone />
    </div>
  );
}
