import { StagecoachError } from '../../../shared/errors.ts';
import { encodeScript, runPowerShell } from '../../../shared/powershell.ts';

const RULE_NAME = 'Stagecoach';
/** Long enough for a person to answer Windows' question. */
const TIMEOUT_MS = 180_000;

/** Runs a PowerShell script, and resolves with its output. */
export type PowerShell = (script: string) => Promise<string>;

/** PowerShell takes typographic quotes for plain ones. */
const quoted = (text: string): string => `'${text.replace(/['‘-‛]/g, '$&$&')}'`;

export const systemPowerShell: PowerShell = (script) => runPowerShell(script, TIMEOUT_MS);

/** Windows Firewall's treatment of links to this program. */
export class Firewall {
  /** Null if that is unknown, as on other systems. */
  state: 'open' | 'blocked' | null = null;

  constructor(
    private readonly powerShell: PowerShell | undefined,
    private readonly program = process.execPath,
  ) {}

  /** Reads the rules through COM, which needs no administrator. Direction 1 is in; action 1 allows. */
  async look(): Promise<void> {
    const script = `
      $policy = New-Object -ComObject HNetCfg.FwPolicy2
      $rules = @($policy.Rules | Where-Object {
        $_.Enabled -and $_.Direction -eq 1 -and $_.ApplicationName -eq ${quoted(this.program)} })
      $blocked = @(1, 2, 4 | Where-Object {
        $kind = $_
        $actions = @($rules | Where-Object { $_.Profiles -band $kind } | ForEach-Object { $_.Action })
        ($policy.CurrentProfileTypes -band $kind) -and $policy.FirewallEnabled($kind) -and
          ($policy.BlockAllInboundTraffic($kind) -or $actions -contains 0 -or
            ($actions -notcontains 1 -and $policy.DefaultInboundAction($kind) -eq 0)) })
      if ($blocked.Count -gt 0) { 'blocked' } else { 'open' }`;
    const answer = (await this.powerShell?.(script).catch(() => ''))?.trim();
    this.state = answer === 'open' || answer === 'blocked' ? answer : null;
  }

  /** Asks once for an administrator's consent, and then lets links and discovery in. */
  async open(): Promise<void> {
    if (!this.powerShell) {
      throw new StagecoachError(
        'invalid_request',
        'Only Windows Firewall can be changed from here.',
        "In this system's firewall, let in the peer port (TCP and UDP), and UDP 5353.",
      );
    }
    const program = quoted(this.program);
    // "Cancel" in Windows' own dialog leaves rules that block, and those beat any that allow.
    // Every profile, as Windows 11 takes each new network for a public one.
    const elevated = `
      Get-NetFirewallApplicationFilter | Where-Object { $_.Program -eq ${program} } |
        Get-NetFirewallRule | Where-Object { $_.Direction -eq 'Inbound' -and $_.Action -eq 'Block' } |
        Remove-NetFirewallRule
      New-NetFirewallRule -DisplayName ${RULE_NAME} -Direction Inbound -Action Allow -Profile Any -Program ${program}`;
    await this.powerShell(
      `Start-Process "$PSHOME\\powershell.exe" -Verb RunAs -Wait -WindowStyle Hidden ` +
        `-ArgumentList '-NoProfile', '-EncodedCommand', '${encodeScript(elevated)}'`,
    ).catch(() => '');
    await this.look();
    if (this.state === 'open') return;
    throw new StagecoachError(
      'forbidden',
      'Windows Firewall still blocks links: consent was not given, it is set to block all incoming connections, or a policy overrides the rule.',
      'Try again, or ask whoever manages this PC. It can still lend, by dialling the others.',
    );
  }
}
