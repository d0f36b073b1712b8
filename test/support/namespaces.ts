import { execFileSync } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { onTestFinished, type TestContext } from 'vitest';
import { orSkip } from './available.ts';

const ip = (words: string) => execFileSync('ip', words.split(' '), { stdio: 'pipe' });

/** A PC or a router. It has no way out but the cables that the test gives it. */
export class Namespace {
  readonly name = `stagecoach-${randomBytes(4).toString('hex')}`;
  /** What runs a command inside it. */
  readonly enter = ['ip', 'netns', 'exec', this.name];
  private cables = 0;

  constructor() {
    ip(`netns add ${this.name}`);
    onTestFinished(() => void ip(`netns delete ${this.name}`));
    this.ip('link set lo up');
  }

  ip(words: string) {
    ip(`-n ${this.name} ${words}`);
  }

  nft(rules: string) {
    execFileSync('ip', [...this.enter.slice(1), 'nft', '-f', '-'], { input: rules });
  }

  /** Lets in only the answers to what it has sent. */
  blockIncoming() {
    this.nft(`table ip wall { chain in { type filter hook input priority 0; policy drop;
      iifname lo accept; ct state established,related accept; }; }`);
  }

  /** Returns the commands that pull the cable out at the far end, unnoticed, and that put it back. */
  plugInto(hub: Switch, address: string, device = `eth${this.cables++}`) {
    const port = `p${randomBytes(4).toString('hex')}`;
    this.ip(`link add ${device} type veth peer name ${port} netns ${hub.name}`);
    hub.ip(`link set ${port} master hub up`);
    this.ip(`address add ${address}/24 dev ${device}`);
    this.ip(`link set ${device} up`);
    const setPort = ['ip', '-n', hub.name, 'link', 'set', port];
    return { cut: [...setPort, 'nomaster'], mend: [...setPort, 'master', 'hub'] };
  }
}

export class Switch extends Namespace {
  constructor() {
    super();
    this.ip('link add hub type bridge mcast_snooping 0');
    this.ip('link set hub up');
  }
}

/** Skips a test, outside CI, where namespaces can't be made. */
export function newSwitch(context: TestContext) {
  return orSkip(context, () => new Switch());
}

/** A PC behind a home router of its own. With `random`, each destination sees another port. */
export function behindNat(internet: Switch, publicAddress: string, ports: 'kept' | 'random') {
  const [router, lan, pc] = [new Namespace(), new Switch(), new Namespace()];
  const subnet = `192.168.${publicAddress.split('.')[3]}`;
  router.plugInto(internet, publicAddress, 'wan');
  router.plugInto(lan, `${subnet}.1`, 'lan');
  execFileSync('ip', [
    ...router.enter.slice(1),
    'sh',
    '-c',
    'echo 1 > /proc/sys/net/ipv4/ip_forward',
  ]);
  router.blockIncoming();
  router.nft(`table ip nat { chain out { type nat hook postrouting priority 100;
    oifname wan masquerade ${ports === 'random' ? 'fully-random' : ''}; }; }`);
  pc.plugInto(lan, `${subnet}.2`);
  pc.ip(`route add default via ${subnet}.1`);
  return pc;
}
