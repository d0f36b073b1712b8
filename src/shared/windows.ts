import { execFile } from 'node:child_process';
import path from 'node:path';

export const WINDOWS_POWERSHELL = inSystem32('WindowsPowerShell/v1.0/powershell.exe');

/** A script as `-EncodedCommand` takes it, which no quoting or code page can change. */
export function encodeScript(script: string): string {
  return Buffer.from(script, 'utf16le').toString('base64');
}

/** Resolves with a script's output, or rejects with its first error. */
export function runPowerShell(
  script: string,
  timeoutMs: number,
  program = WINDOWS_POWERSHELL,
): Promise<string> {
  // By default a script goes on after an error, and succeeds. Standard error would be XML.
  const strict = `
    $ErrorActionPreference = 'Stop'
    try { ${script} } catch { $_.Exception.Message; exit 1 }`;
  const words = ['-NoProfile', '-NonInteractive', '-EncodedCommand', encodeScript(strict)];
  // From a terminal of PowerShell 7, this names modules that Windows PowerShell fails to load.
  const env = Object.fromEntries(
    Object.entries(process.env).filter(([name]) => name.toLowerCase() !== 'psmodulepath'),
  );
  return new Promise((resolve, reject) => {
    const options = { env, timeout: timeoutMs, windowsHide: true };
    execFile(program, words, options, (error, output) => {
      if (!error) resolve(output);
      else if (error.killed) reject(new Error(`It did not finish within ${timeoutMs / 1000} s.`));
      else
        reject(new Error(output.trim() || `It ended with ${error.code ?? error.signal ?? '?'}.`));
    }).stdin?.end();
  });
}

/** A file of Windows' own, by absolute path so that no other folder can supply it. */
export function inSystem32(...parts: string[]): string {
  return path.join(process.env.SystemRoot ?? 'C:\\Windows', 'System32', ...parts);
}
