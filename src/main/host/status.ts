import { settingsSchema } from '../../shared/settings.ts';
import type { Status } from '../../shared/status.ts';
import type { Host } from '../host.ts';
import { VERSION } from '../programs/installation.ts';
import { memoryStatus } from './memory.ts';
import { listModels } from './models.ts';
import { pendingSettings } from './settings.ts';

const shownSettings = settingsSchema.omit({ api_key: true });

export async function statusOf(host: Host): Promise<Status> {
  const { stages, network } = host;
  const [models] = await Promise.all([
    listModels(host),
    ...stages.list().map((stage) => stage.refresh()),
  ]);
  const { lends, reason } = host.lending.verdict();
  return {
    id: network.id,
    name: host.name,
    version: VERSION,
    url: host.url,
    contributing: lends,
    contributing_reason: reason,
    lending: host.lending.status(),
    tokens_per_s: host.generator.tokens.perSecond,
    memory: memoryStatus(host),
    hardware: host.hardware.known ?? null,
    stages: stages
      .list()
      .map((stage) => stage.status())
      .sort(
        (a, b) => a.model.localeCompare(b.model) || (a.layers?.[0] ?? 1e9) - (b.layers?.[0] ?? 1e9),
      ),
    peers: network.peers(),
    network: network.status(),
    models,
    routes: host.routes.status(),
    chats: host.conversations.status(),
    notices: host.home.notices.list(),
    settings: shownSettings.parse(host.settings.current),
    needs_key: host.settings.current.api_key !== null,
    pending_settings: pendingSettings(host),
  };
}
