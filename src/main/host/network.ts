import type { Command, Result } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import type { Call, Handlers } from './services.ts';

async function sharedModels({ host: { network } }: Call): Promise<Result<'network_models'>> {
  await network.contacted();
  await network.survey();
  return network.status()?.models ?? [];
}

export const NETWORK_HANDLERS: Handlers<Extract<Command, `network_${string}`>> = {
  network_create: async ({ host }, way) => ({ invite: await host.network.create(way) }),
  network_invite: ({ host }) => ({ invite: host.network.invite() }),
  network_join: async ({ host, signal }, { invite }) => ({
    joined: true,
    peers_online: await host.network.join(invite, signal),
    problems: host.network.status()?.problems ?? [],
  }),
  async network_leave({ host }) {
    const { store, routes, network } = host;
    await network.leave();
    for (const { name } of store.entries().filter((entry) => entry.borrowed && !entry.from_shard)) {
      store.delete(name);
      await routes.unload(name);
    }
    store.forgetLent();
    await host.sweep();
    return { left: true };
  },
  async network_remove({ host }, { peer }) {
    const { id, name } = await host.network.remove(peer);
    return { removed: { id, name }, invite: host.network.invite() };
  },
  network_pardon({ host: { network } }, { peer }) {
    const { id, name } = network.memberNamed(peer);
    network.standing.pardon(id);
    return { pardoned: { id, name } };
  },
  network_models: sharedModels,
  async network_take({ host, signal }, { model, id: wantedId }) {
    const { store, library, routes } = host;
    const oldId = store.has(model) ? store.entry(model).id : undefined;
    const { name, id } = await library.take(model, wantedId, signal);
    if (id !== oldId) {
      await routes.unload(name, 'drained');
      await host.sweep();
      void host.loadKeptModels();
    }
    return { name, id };
  },
  /** An approval is stored by the model's id, so that nobody can put another model under an approved name. */
  async network_approve(call, { model, approved }) {
    const { settings, lending } = call.host;
    const shared = await sharedModels(call);
    const listed = settings.current.approved_model;
    const isNamed = ({ id, name }: { id: string; name?: string }): boolean =>
      name === model || (model.length >= 8 && id.startsWith(model));
    const ids = new Set(
      [...shared, ...listed.map((id) => ({ id }))].filter(isNamed).map(({ id }) => id),
    );
    const [id] = ids;
    if (id === undefined || ids.size > 1) {
      throw new StagecoachError(
        'model_not_found',
        id === undefined
          ? `No member that is online shares "${model}".`
          : `Several models are called "${model}".`,
        '"stagecoach network models" lists them, with their ids.',
        'model',
      );
    }
    settings.set('approved_model', [
      ...listed.filter((other) => other !== id),
      ...(approved ? [id] : []),
    ]);
    await lending.enforce();
    return { id, approved };
  },
  async network_firewall({ host }) {
    await host.network.openFirewall();
    return { firewall: 'open' };
  },
};
