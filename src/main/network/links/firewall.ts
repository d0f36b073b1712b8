import { z } from 'zod';
import { StagecoachError } from '../../../shared/errors.ts';
import type { NetworkStatus } from '../../../shared/network.ts';
import { encodeScript, runPowerShell } from '../../../shared/windows.ts';

const RULE_NAME = 'Stagecoach';
/** Long enough for a person to answer Windows' question. */
const TIMEOUT_MS = 180_000;
const MDNS_PORT = 5353;
/** As Windows numbers them. */
const PROTOCOLS = { TCP: 6, UDP: 17, any: 256 };
const PUBLIC_PROFILE = 4;

/** Runs a PowerShell script, and resolves with its output. */
export type PowerShell = (script: string) => Promise<string>;

/** Where a host accepts links. The DHT takes the same port for UDP, unless that one is in use. */
export interface PeerPorts {
  readonly tcp: number;
  readonly udp: number;
}

const policySchema = z.object({
  /** A bit for each kind of network that this PC is on now: domain, private and public. */
  current: z.int(),
  /** The current profiles for which the firewall is on. */
  profiles: z.array(z.object({ bit: z.int(), blocks_all: z.boolean(), allows_rest: z.boolean() })),
  /** This program's inbound rules. */
  rules: z.array(
    z.object({ allows: z.boolean(), profiles: z.int(), protocol: z.int(), ports: z.string() }),
  ),
  /** Whether a rule of our name lets in every protocol and port, for any copy of the program. */
  has_wide_rule: z.boolean(),
});
type Policy = z.infer<typeof policySchema>;

interface Opening {
  readonly protocol: 'TCP' | 'UDP';
  readonly port: number;
  readonly from: 'Any' | 'LocalSubnet';
}

/** PowerShell takes typographic quotes for plain ones. */
const quoted = (text: string): string => `'${text.replace(/['‘-‛]/g, '$&$&')}'`;

export const systemPowerShell: PowerShell = (script) => runPowerShell(script, TIMEOUT_MS);

function openingsFor({ tcp, udp }: PeerPorts): Opening[] {
  return [
    { protocol: 'TCP', port: tcp, from: 'Any' },
    { protocol: 'UDP', port: udp, from: 'Any' },
    { protocol: 'UDP', port: MDNS_PORT, from: 'LocalSubnet' },
  ];
}

/** A rule's ports are `*`, or a list such as `80,7000-8000`. */
function covers(rule: Policy['rules'][number], { protocol, port }: Opening): boolean {
  const isListed = rule.ports.split(',').some((range) => {
    const [first = NaN, last = first] = range.split('-').map(Number);
    return range === '*' || (first <= port && port <= last);
  });
  return rule.protocol === PROTOCOLS.any || (rule.protocol === PROTOCOLS[protocol] && isListed);
}

function stateOf(policy: Policy, ports: PeerPorts): NonNullable<NetworkStatus['firewall']> {
  if (policy.has_wide_rule) return 'too_wide';
  const isOpen = policy.profiles.every((profile) =>
    openingsFor(ports).every((opening) => {
      const rules = policy.rules.filter(
        (rule) => (rule.profiles & profile.bit) !== 0 && covers(rule, opening),
      );
      // A rule that blocks beats any that allows.
      const isAllowed =
        rules.length > 0 ? rules.every(({ allows }) => allows) : profile.allows_rest;
      return isAllowed && !profile.blocks_all;
    }),
  );
  return isOpen ? 'open' : 'blocked';
}

/** Windows Firewall's treatment of links to one host. */
export class Firewall {
  /** Null if that is unknown, as on other systems. */
  state: NetworkStatus['firewall'] = null;

  constructor(
    private readonly powerShell: PowerShell | undefined,
    /** The rules name this folder, so that two hosts on one PC don't replace each other's rules. */
    private readonly homeFolder: string,
    private readonly program = process.execPath,
  ) {}

  async look(ports: PeerPorts): Promise<NetworkStatus['firewall']> {
    const policy = await this.readPolicy();
    return (this.state = policy ? stateOf(policy, ports) : null);
  }

  /** Asks once for an administrator's consent, and then lets in the peer port and mDNS. */
  async open(ports: PeerPorts): Promise<void> {
    if (!this.powerShell) {
      const message = 'Only Windows Firewall can be changed from here.';
      const remedy = `In this system's firewall, let in TCP ${ports.tcp}, and UDP ${ports.udp} and ${MDNS_PORT}.`;
      throw new StagecoachError('invalid_request', message, remedy);
    }
    if (ports.tcp === 0) {
      const message = 'The peer port is 0, so it is another one at each start.';
      throw new StagecoachError('invalid_request', message, 'Set "peer_port" to a number.');
    }
    const isPublic = (((await this.readPolicy())?.current ?? 0) & PUBLIC_PROFILE) !== 0;
    const elevated = encodeScript(this.replacingScript(openingsFor(ports), isPublic));
    await this.powerShell(
      `Start-Process "$PSHOME\\powershell.exe" -Verb RunAs -Wait -WindowStyle Hidden ` +
        `-ArgumentList '-NoProfile', '-EncodedCommand', '${elevated}'`,
    ).catch(() => '');
    const state = await this.look(ports);
    if (state === 'open') return;
    throw state === 'too_wide'
      ? new StagecoachError(
          'forbidden',
          'The rule that opens every port is still there: consent was not given, or a policy protects the rule.',
          `Try again, or delete the inbound rule "${RULE_NAME}" in Windows Defender Firewall.`,
        )
      : new StagecoachError(
          'forbidden',
          'Windows Firewall still blocks links: consent was not given, it is set to block all incoming connections, or a policy overrides the rule.',
          'Try again, or ask whoever manages this PC. It can still lend, by dialling the others.',
        );
  }

  /** Reads the rules through COM, which needs no administrator. Direction 1 is in; action 1 allows. */
  private async readPolicy(): Promise<Policy | undefined> {
    const script = `
      $policy = New-Object -ComObject HNetCfg.FwPolicy2
      $inbound = @($policy.Rules | Where-Object { $_.Enabled -and $_.Direction -eq 1 })
      ConvertTo-Json -Compress -Depth 3 @{
        current = $policy.CurrentProfileTypes
        profiles = @(1, 2, 4 |
          Where-Object { ($policy.CurrentProfileTypes -band $_) -and $policy.FirewallEnabled($_) } |
          ForEach-Object { @{
            bit = $_
            blocks_all = $policy.BlockAllInboundTraffic($_)
            allows_rest = $policy.DefaultInboundAction($_) -eq 1 } })
        rules = @($inbound | Where-Object { $_.ApplicationName -eq ${quoted(this.program)} } |
          ForEach-Object { @{
            allows = $_.Action -eq 1; profiles = $_.Profiles; protocol = $_.Protocol; ports = "$($_.LocalPorts)" } })
        has_wide_rule = @($inbound | Where-Object {
          $_.Name -eq '${RULE_NAME}' -and $_.Action -eq 1 -and $_.Protocol -eq ${PROTOCOLS.any} }).Count -gt 0
      }`;
    return this.powerShell?.(script)
      .then((output) => policySchema.parse(JSON.parse(output)))
      .catch(() => undefined);
  }

  /**
   * Deletes this host's earlier rules, a wide one, and those that "Cancel" in Windows' own dialog
   * leaves to block the program. Windows 11 takes each new network for a public one, so that
   * profile is opened too, but only by a PC that is on such a network.
   */
  private replacingScript(openings: readonly Opening[], isPublic: boolean): string {
    const program = quoted(this.program);
    const description = quoted(`For the Stagecoach host in ${this.homeFolder}`);
    const profiles = isPublic ? 'Domain,Private,Public' : 'Domain,Private';
    return [
      `Get-NetFirewallRule | Where-Object { $_.Direction -eq 'Inbound' -and (`,
      `$_.Description -eq ${description} -or`,
      `($_.Action -eq 'Allow' -and $_.DisplayName -eq '${RULE_NAME}' -and ($_ | Get-NetFirewallPortFilter).Protocol -eq 'Any') -or`,
      `($_.Action -eq 'Block' -and ($_ | Get-NetFirewallApplicationFilter).Program -eq ${program})`,
      `) } | Remove-NetFirewallRule`,
      ...openings.map(
        ({ protocol, port, from }) =>
          `New-NetFirewallRule -DisplayName '${RULE_NAME} (${protocol} ${port})' -Description ${description} ` +
          `-Direction Inbound -Action Allow -Profile ${profiles} -Program ${program} ` +
          `-Protocol ${protocol} -LocalPort ${port} -RemoteAddress ${from}`,
      ),
    ].join('\n');
  }
}
