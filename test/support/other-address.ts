import { once } from 'node:events';
import http from 'node:http';

/** A request from another address of loopback, and so from another client. */
export async function postFrom(
  localAddress: string,
  url: string,
  body: string | Uint8Array,
  headers = {},
) {
  const request = http.request(url, { method: 'POST', localAddress, headers }).end(body);
  return (await once(request, 'response'))[0] as http.IncomingMessage;
}
