// Our scripts on PowerShell 7 for Linux, with functions in place of what only Windows has.
import { execFileSync } from 'node:child_process';
import fs from 'node:fs';
import path from 'node:path';
import { afterEach, expect, test, vi, type TestContext } from 'vitest';
import { once } from '../../scripts/kernels/tools.ts';
import { Firewall } from '../../src/main/network/links/firewall.ts';
import { runPowerShell } from '../../src/shared/windows.ts';
import { installedProviderLibraries } from '../../src/worker/windows/packages.ts';
import { orSkip } from '../support/available.ts';
import { newFolder } from '../support/folders.ts';

const TIMEOUT_MS = 120_000;
const PROGRAM = "C:\\Users\\Zoë O'Neil’s $(PC)\\Stagecoach.exe";
const PORTS = { tcp: 7879, udp: 7879 };

afterEach(() => void vi.unstubAllEnvs());

/** A PowerShell that runs `prelude` before the script that it is given. */
async function powerShellWith(context: TestContext, prelude = '') {
  const prefix = await orSkip(context, () =>
    once('powershell-7', (work) => {
      const made = path.join(work, 'prefix');
      const words = ['create', '-qy', '-p', made, '-c', 'conda-forge', 'powershell=7'];
      execFileSync('micromamba', words, { stdio: 'pipe' });
      return made;
    }),
  );
  const folder = newFolder();
  const program = path.join(folder, 'powershell');
  fs.writeFileSync(`${program}.prelude`, Buffer.from(`${prelude}\n`, 'utf16le'));
  const lines = [
    '#!/bin/sh',
    `export HOME='${folder}' DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1`,
    'export POWERSHELL_TELEMETRY_OPTOUT=1 POWERSHELL_UPDATECHECK=Off',
    'script=$(echo "$4" | base64 -d | cat "$0.prelude" - | base64 -w0)',
    `exec '${prefix}/bin/pwsh' "$1" "$2" "$3" "$script"`,
  ];
  fs.writeFileSync(program, lines.join('\n'), { mode: 0o755 });
  return program;
}

async function firewallWith(context: TestContext, prelude: string) {
  const program = await powerShellWith(context, prelude);
  return new Firewall(
    (script) => runPowerShell(script, TIMEOUT_MS, program),
    `${PROGRAM} [home]`,
    PROGRAM,
  );
}

/** The firewall of a PC on a public network (profile 4), in a file that elevated scripts change. */
function policy(rules: object[], { isOn = true, blocksAll = false } = {}) {
  const file = path.join(newFolder(), 'rules.json');
  const usual = { Enabled: true, Direction: 1, Action: 1, Profiles: 7, Protocol: 256 };
  const ours = { ...usual, ApplicationName: PROGRAM.toLowerCase() };
  fs.writeFileSync(file, JSON.stringify(rules.map((rule) => ({ ...ours, ...rule }))));
  return `
    function Read-Rules { Get-Content '${file}' -Raw | ConvertFrom-Json }
    function Write-Rules($all) { ConvertTo-Json @($all) | Set-Content '${file}' }
    function New-Object($ComObject) {
      [pscustomobject]@{ CurrentProfileTypes = 4; Rules = @(Read-Rules) } |
        Add-Member -PassThru ScriptMethod FirewallEnabled { $${isOn} } |
        Add-Member -PassThru ScriptMethod BlockAllInboundTraffic { $${blocksAll} } |
        Add-Member -PassThru ScriptMethod DefaultInboundAction { 0 }
    }
    function Start-Process($FilePath, $Verb, [switch]$Wait, $WindowStyle, $ArgumentList) {
      Invoke-Expression ([Text.Encoding]::Unicode.GetString([Convert]::FromBase64String($ArgumentList[-1])))
    }
    function Get-NetFirewallRule {
      @(Read-Rules) | ForEach-Object { [pscustomobject]@{
        DisplayName = $_.Name; Description = $_.Description; Rule = $_
        Direction = @('', 'Inbound', 'Outbound')[$_.Direction]; Action = @('Block', 'Allow')[$_.Action] } }
    }
    filter Get-NetFirewallApplicationFilter { @{ Program = $_.Rule.ApplicationName } }
    filter Get-NetFirewallPortFilter { @{ Protocol = @{ 6 = 'TCP'; 17 = 'UDP'; 256 = 'Any' }[[int]$_.Rule.Protocol] } }
    filter Remove-NetFirewallRule {
      $gone = ConvertTo-Json $_.Rule
      Write-Rules @(Read-Rules | Where-Object { (ConvertTo-Json $_) -ne $gone })
    }
    function New-NetFirewallRule($DisplayName, $Description, $Direction, $Action, $Profile, $Program, $Protocol, $LocalPort, $RemoteAddress) {
      Write-Rules (@(Read-Rules) + [ordered]@{
        Name = $DisplayName; Description = $Description; Enabled = $true; Direction = 1; Action = 1
        Profiles = [int]($Profile | ForEach-Object { @{ Domain = 1; Private = 2; Public = 4 }[$_] } | Measure-Object -Sum).Sum
        ApplicationName = $Program; Protocol = @{ TCP = 6; UDP = 17 }[$Protocol]; LocalPorts = "$LocalPort"; From = $RemoteAddress })
    }`;
}

test.for([
  ['a rule that allows', 'open', [{}], {}],
  ['a rule for private networks alone', 'blocked', [{ Profiles: 2 }], {}],
  ["another program's rule", 'blocked', [{ ApplicationName: 'C:\\other.exe' }], {}],
  ['a rule that blocks beside one that allows', 'blocked', [{}, { Action: 0 }], {}],
  ['all incoming connections blocked', 'blocked', [{}], { blocksAll: true }],
  ['a rule of ours for every port', 'too_wide', [{ Name: 'Stagecoach' }], {}],
  ['the firewall off', 'open', [], { isOn: false }],
] as const)('with %s, links are %s', async ([, state, rules, options], context) => {
  const firewall = await firewallWith(context, policy([...rules], options));
  await firewall.look(PORTS);
  expect(firewall.state).toBe(state);
});

test('a firewall that cannot be read is unknown, not open', async (context) => {
  const firewall = await firewallWith(context, "function New-Object { Write-Error 'Denied' }");
  await firewall.look(PORTS);
  expect(firewall.state).toBeNull();
});

test("opening the firewall replaces wide and blocking rules and this host's own, and no other", async (context) => {
  const others = [
    { Name: 'Node.js', Profiles: 2 },
    {
      Name: 'another host',
      Description: 'For the Stagecoach host in D:',
      Protocol: 6,
      LocalPorts: '9',
    },
    { Name: 'another program', Action: 0, ApplicationName: 'C:\\other.exe' },
  ];
  const wide = { Name: 'Stagecoach', ApplicationName: 'C:\\node.exe' };
  const prelude = policy([{ Action: 0 }, wide, ...others]);
  const firewall = await firewallWith(context, prelude);
  await firewall.open(PORTS);
  const moved = { tcp: 9000, udp: 9001 };
  expect(await firewall.look(moved)).toBe('blocked');
  await firewall.open(moved);
  const rules = JSON.parse(fs.readFileSync(/Get-Content '(.*?)'/.exec(prelude)![1], 'utf8'));
  expect(rules).toMatchObject([
    ...others,
    { ApplicationName: PROGRAM, Protocol: 6, LocalPorts: '9000' },
    { ApplicationName: PROGRAM, Protocol: 17, LocalPorts: '9001' },
    { ApplicationName: PROGRAM, Protocol: 17, LocalPorts: '5353', From: 'LocalSubnet' },
  ]);
});

test("a plugin is found among the packages, whatever its folder's alphabet", async (context) => {
  const folder = path.join(newFolder(), 'Программы');
  const library = path.join(folder, 'ExecutionProvider', 'onnxruntime_providers_qnn.dll');
  fs.mkdirSync(path.dirname(library), { recursive: true });
  fs.writeFileSync(library, '');
  const name = 'Microsoft.WinML.Qualcomm.QNN.EP.2';
  const fullName = `${name}_2.1.0.0_${process.arch}__8wekyb3d8bbwe`;
  const listed = `@{ Name = '${name}'; PackageFullName = '${fullName}'; InstallLocation = '${folder}' }`;
  const find = async (body: string) =>
    installedProviderLibraries(await powerShellWith(context, `function Get-AppxPackage {${body}}`));
  expect(await find(listed)).toEqual([
    { name: 'QNNExecutionProvider', version: '2.1.0.0', library_path: library },
  ]);
  expect(await find('')).toEqual([]);
  await expect(find("Write-Error 'The service is off.'")).rejects.toThrow(
    /providers: The service is off\.$/,
  );
});

test("another PowerShell's modules are not passed on", async (context) => {
  vi.stubEnv('PSModulePath', '/foreign/modules');
  const paths = await runPowerShell('$env:PSModulePath', TIMEOUT_MS, await powerShellWith(context));
  expect(paths).toContain('Modules');
  expect(paths).not.toContain('foreign');
});
