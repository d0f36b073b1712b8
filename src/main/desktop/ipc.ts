import type { MessagePortMain, WebContents } from 'electron';
import type { Bridge, BridgeMessage } from '../../shared/bridge.ts';
import type { CallChannel, CallRequest } from '../../shared/desktop-api.ts';
import { asStagecoachError } from '../../shared/errors.ts';
import { PAGE_ORIGIN } from './page.ts';

const CHANNEL: CallChannel = 'stagecoach:call';

/** Answers the calls of our own page in `contents`, and of nothing else. */
export function serveIpc(contents: WebContents, bridge: Bridge): void {
  contents.ipc.on(CHANNEL, ({ senderFrame, ports: [port] }, request: CallRequest) => {
    const isOurPage = senderFrame?.parent === null && senderFrame.origin === PAGE_ORIGIN;
    if (isOurPage && port) void answer(bridge, request, port);
    else port?.close();
  });
}

/** Each call has a port of its own, which closes when the page cancels, reloads or crashes. */
async function answer(bridge: Bridge, request: CallRequest, port: MessagePortMain): Promise<void> {
  const closed = new AbortController();
  const send = (message: BridgeMessage): void => port.postMessage(message);
  port.once('close', () => closed.abort());
  port.start();
  try {
    // The host checks the command and its parameters.
    const result = await bridge(request.command, request.parameters as never, {
      signal: closed.signal,
      onEvent: (event) => send({ event }),
    });
    send({ result });
  } catch (error) {
    send({ error: asStagecoachError(error).toBody() });
  }
}
