import fs from 'node:fs';
import Module, { createRequire } from 'node:module';
import type * as XGrammar from '@mlc-ai/web-xgrammar';
import { messageOf } from '../../../shared/errors.ts';

let lastComplaint: string | undefined;

// The library logs why a grammar is bad, and throws only that it has aborted.
console.error = (line: unknown): void => {
  lastComplaint =
    /^\[FATAL\] \S+ (?:Check failed: .* is false: )?(.*)/s.exec(String(line))?.[1] ?? lastComplaint;
};

/** The package declares an ES module and holds a CommonJS one, so it is compiled under another name. */
function load(): typeof XGrammar {
  const file = createRequire(import.meta.url).resolve('@mlc-ai/web-xgrammar');
  const module = new Module(file) as Module & { _compile(source: string, name: string): void };
  module._compile(fs.readFileSync(file, 'utf8'), file.replace(/\.js$/, '.cjs'));
  return module.exports as typeof XGrammar;
}

export const xgrammar = load();

/** Whether it has aborted in this process, after which its memory can't be trusted for long. */
export function hasAborted(): boolean {
  return lastComplaint !== undefined;
}

export function reasonOf(error: unknown): string {
  if (typeof error === 'number') return 'the grammar library cannot read it';
  const message = messageOf(error);
  const reason = message.startsWith('Aborted') ? (lastComplaint ?? message) : message;
  return reason.slice(0, 500).trim().replace(/\.$/, '');
}
