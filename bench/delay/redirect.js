// Preloaded into a host. Sends every connection that it opens to the proxy whose port is in this
// module's URL. Hosts pass each other's real addresses on, so they would dial round a proxy that
// they were merely pointed at. Workers and HTTP clients connect to the host, and are not touched.
import net from 'node:net';

const proxyPort = Number(new URL(import.meta.url).searchParams.get('port'));
const { connect } = net;

/** @param {net.TcpNetConnectOpts} options */
function connectThroughProxy(options) {
  const socket = connect({ ...options, host: '127.0.0.1', port: proxyPort });
  const header = Buffer.alloc(2);
  header.writeUInt16BE(options.port);
  socket.write(header);
  return socket;
}

Object.assign(net, { connect: connectThroughProxy });
