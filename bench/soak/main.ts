// npm run soak [-- --minutes N --seed TEXT --json]
import fs from 'node:fs';
import os from 'node:os';
import path from 'node:path';
import { parseArgs } from 'node:util';
import { Agent, setGlobalDispatcher } from 'undici';
import { describeFindings } from './report.ts';
import { soak } from './soak.ts';

const { values: options } = parseArgs({
  options: {
    minutes: { type: 'string', default: '30' },
    seed: { type: 'string', default: '1' },
    json: { type: 'boolean' },
  },
});
const minutes = Number(options.minutes);
if (!(minutes > 0)) throw new Error('--minutes takes a number above 0.');
if (process.platform !== 'linux') throw new Error('The soak reads /proc. Run it on Linux.');

// An idle connection of ours would count as a descriptor that a host has left open.
setGlobalDispatcher(new Agent({ keepAliveMaxTimeout: 1000 }));

const folder = fs.mkdtempSync(path.join(os.tmpdir(), 'stagecoach-soak-'));
const findings = await soak(folder, minutes, options.seed);
const run = { cpu: os.cpus()[0]?.model, node: process.version, minutes, seed: options.seed };
console.log(options.json ? JSON.stringify({ ...run, ...findings }) : describeFindings(findings));
if (findings.faults.length === 0) fs.rmSync(folder, { recursive: true });
else console.error(`The hosts' homes and logs are kept in ${folder}`);
// A soak that could not go on still has clients that wait for their next turn.
process.stdout.write('', () => process.exit(findings.faults.length === 0 ? 0 : 1));
