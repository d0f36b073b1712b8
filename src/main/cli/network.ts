import { once } from 'node:events';
import { Option } from 'commander';
import type { Parameters, Result } from '../../shared/bridge.ts';
import { StagecoachError } from '../../shared/errors.ts';
import { discoverySchema } from '../../shared/settings.ts';
import { readSettings } from '../home/settings-file.ts';
import { toNumber, type CommandKit } from './kit.ts';
import { describeSharedModels } from './reports.ts';
import type { Context } from './session.ts';

const WHAT_PEERS_SEE =
  'Members can fetch your shared models, and can work out the text and see the tensors that you run on their PCs.';
const RENDEZVOUS_PORT = 7880;

type Way = Parameters<'network_create'>;

/** Asks how members are found, unless a flag or a setting says so already. */
async function chooseDiscovery(
  { home, terminal, signal }: Context,
  way: Way,
): Promise<Way['discovery']> {
  if (way.discovery) return way.discovery;
  if (way.bootstrap) return 'internet';
  if (readSettings(home).discovery) return undefined;
  const question = 'Are the PCs in this building, or anywhere (found through public nodes)? [B/a] ';
  const answer = await terminal.ask(question, signal);
  if (answer === undefined) return undefined;
  return /^a/i.test(answer) ? 'internet' : 'lan';
}

function describeJoining({ peers_online: online, problems }: Result<'network_join'>): string {
  const lines = problems.map((one) => `No link to ${one.address}. ${one.message} ${one.remedy}`);
  if (online === 0 && problems.length === 0)
    lines.push(
      'Stagecoach looks for members while it runs, and "status" says why one has no link.',
    );
  return [`Joined. Peers online: ${online}.`, ...lines].join('\n');
}

async function rendezvous(
  { home, terminal, signal }: Context,
  options: { host?: string; port: number },
): Promise<void> {
  const [{ startRendezvous }, { keyPairOf }, { lanAddresses }] = await Promise.all([
    import('../network/rendezvous.ts'),
    import('../network/network.ts'),
    import('../network/links/interfaces.ts'),
  ]);
  const { host = lanAddresses('0.0.0.0')[0], port } = options;
  if (host === undefined)
    throw new StagecoachError(
      'address_unavailable',
      'This PC has no IPv4 address.',
      'Connect it, or give --host.',
    );
  const { bootstrap, relay, close } = await startRendezvous({ host, port }, keyPairOf(home));
  terminal.result(
    { bootstrap: [bootstrap], relay },
    `Running. Found a network on it with:\n  stagecoach network create --bootstrap ${bootstrap}`,
  );
  if (!signal.aborted) await once(signal, 'abort');
  await close();
}

export function addNetworkCommands({ program, terminal, define, context, ask }: CommandKit): void {
  const network = define(program, 'network', 'create, join or manage a network of PCs');
  define(network, 'create', 'found a network, and print its invite')
    .addOption(
      new Option('--discovery <HOW>', 'lan is this building; internet is anywhere').choices(
        discoverySchema.options,
      ),
    )
    .option(
      '--bootstrap <HOST:PORT...>',
      "the address of a rendezvous, in place of the public DHT's",
    )
    .action(async (way: Way) => {
      terminal.log(WHAT_PEERS_SEE);
      const discovery = await chooseDiscovery(context(), way);
      await ask('network_create', { discovery, bootstrap: way.bootstrap }, ({ invite }) => invite);
    });
  define(network, 'invite', 'print an invite').action(() =>
    ask('network_invite', {}, ({ invite }) => invite),
  );
  define(network, 'join <INVITE>', 'join a network').action((invite: string) => {
    terminal.log(WHAT_PEERS_SEE);
    return ask('network_join', { invite }, describeJoining);
  });
  define(network, 'leave', 'leave the network, and delete what was fetched from it').action(() =>
    ask('network_leave', {}, () => 'Left the network.'),
  );
  define(network, 'remove <PEER>', 'as the founder, remove a member and void all invites').action(
    (peer: string) =>
      ask(
        'network_remove',
        { peer },
        ({ removed, invite }) =>
          `Removed ${removed.name}. Earlier invites are void; the new one is\n${invite}`,
        'dial',
      ),
  );
  define(network, 'pardon <PEER>', 'use a banned or dropped peer again').action((peer: string) =>
    ask('network_pardon', { peer }, ({ pardoned }) => `${pardoned.name} may be used again.`),
  );
  define(network, 'models', 'list the models that members share').action(() =>
    ask('network_models', {}, describeSharedModels, 'dial'),
  );
  define(network, 'take <NAME>', 'give a name to the model that members share under it now')
    .option('--id <ID>', 'the start of its id, if they share several')
    .action((model: string, { id }: { id?: string }) =>
      ask(
        'network_take',
        { model, id },
        (taken) => `"${taken.name}" now means the model ${taken.id.slice(0, 12)}.`,
        'dial',
      ),
    );
  define(network, 'approve <MODEL>', "run a member's model with --lend-models approved")
    .option('--revoke', 'take the approval back')
    .action((model: string, { revoke = false }: { revoke?: boolean }) =>
      ask(
        'network_approve',
        { model, approved: !revoke },
        () => `${model} is ${revoke ? 'not ' : ''}approved.`,
        'dial',
      ),
    );
  define(
    network,
    'firewall',
    'open the peer port and mDNS in Windows Firewall; Windows asks for consent',
  ).action(() => ask('network_firewall', {}, () => 'Links are let in, at the peer port alone.'));

  define(program, 'rendezvous', "run bootstrap nodes and a relay of one's own")
    .option('--host <IP>', "the IPv4 address at which members reach it; by default this PC's")
    .option('--port <N>', 'the first of its six UDP ports', toNumber, RENDEZVOUS_PORT)
    .action((options: { host?: string; port: number }) => rendezvous(context(), options));
}
