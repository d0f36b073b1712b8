// A host in a process of its own, which a test drives over IPC: node host-main.js HOME FLAGS
import { execFileSync } from 'node:child_process';
import { serveHttp } from '../../dist/main/api/server.js';
import { Home } from '../../dist/main/home/home.js';
import { Host } from '../../dist/main/host.js';
import { LocalStage } from '../../dist/main/stages/local-stage.js';

const home = new Home(process.argv[2]);
let idleSeconds = 3600;
const host = await Host.open({
  home,
  unlock: home.tryLock(),
  flags: { port: 0, ...JSON.parse(process.argv[3]) },
  reach: 'listen',
  log: (line) => process.send({ line }),
  sensors: { idleSeconds: () => idleSeconds, othersCpuSeconds: () => 0, isOnBattery: () => false },
});
const { url } = await serveHttp(host);

function setIdle(seconds) {
  idleSeconds = seconds;
  return host.lending.enforce();
}

let trap;
const { step } = LocalStage.prototype;
LocalStage.prototype.step = async function (steps, ...rest) {
  const results = await step.call(this, steps, ...rest);
  if (trap && steps.some(({ length }) => length > 1) === trap.inPrefill && trap.after-- === 0) {
    const { signal, command } = trap;
    trap = undefined;
    await new Promise((resolve) => process.send({ isSprung: true }, resolve));
    if (signal) process.kill(process.pid, signal);
    else if (command) execFileSync(command[0], command.slice(1));
    else await setIdle(0);
  }
  return results;
};

const COMMANDS = {
  call: host.call,
  setIdle,
  /** After so many steps of one kind: sends itself a signal, runs a command, or has its owner return. */
  arm: (fault) => void (trap = fault),
  post: async (route, body) =>
    (await fetch(url + route, { method: 'POST', body: JSON.stringify(body) })).text(),
};

process.on('disconnect', () => process.exit());
process.on('message', async ({ id, command, parameters }) => {
  try {
    process.send({ id, result: await COMMANDS[command](...parameters) });
  } catch (error) {
    process.send({ id, error: { code: error.code, message: error.message } });
  }
});
process.send({ id: 0 });
