import type { ReactNode } from 'react';
import { deviceSchema } from '../../shared/protocol/providers.ts';

export function DeviceBadge({ device, title }: { device: string; title?: string }): ReactNode {
  return (
    <span className={`badge ${deviceSchema.safeParse(device).data ?? ''}`} title={title}>
      {device.toUpperCase()}
    </span>
  );
}
