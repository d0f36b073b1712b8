import { Component, type ReactNode } from 'react';
import { messageOf } from '../../shared/errors.ts';

interface Properties {
  readonly fallback: (message: string) => ReactNode;
  readonly children: ReactNode;
}

/** Keeps a failure to draw from blanking the whole window. */
export class Boundary extends Component<Properties, { message?: string }> {
  override state: { message?: string } = {};

  static getDerivedStateFromError(error: unknown): { message: string } {
    return { message: messageOf(error) };
  }

  override render(): ReactNode {
    const { message } = this.state;
    return message === undefined ? this.props.children : this.props.fallback(message);
  }
}
