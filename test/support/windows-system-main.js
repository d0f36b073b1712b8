// Runs on Windows' Node, beside dist/. Prints the proxy that the system gives for each address.
import { wrongBuild } from './dist/main/machine/emulation.js';
import { windowsProxyFor } from './dist/main/programs/downloads/windows-proxy.js';

const proxies = process.argv.slice(2).map((address) => windowsProxyFor(new URL(address)) ?? null);
console.log(JSON.stringify({ proxies, isWrongBuild: wrongBuild() !== undefined }));
