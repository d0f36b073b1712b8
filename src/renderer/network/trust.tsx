import type { ReactNode } from 'react';

export function WhatPeersSee(): ReactNode {
  return (
    <section className="notice stack tight" aria-label="What peers can see">
      <h3>Share a network only with people you trust</h3>
      <ul>
        <li>Peers see this PC’s name, address, devices, and when it is free to lend.</li>
        <li>They can fetch your shared models. Private models stay on this PC.</li>
        <li>A determined peer can turn what it computes for a chat back into your text.</li>
        <li>A peer sees the inputs of any other graph that it runs for you.</li>
      </ul>
    </section>
  );
}
