// The program that fetches a maker's package. As a child, it keeps TLS and its memory out of the host.
import type { Progress } from '../../../shared/status.ts';
import { answerRequests } from '../../programs/program.ts';
import { fetchWheel, type Wheel } from './wheel.ts';

export interface WheelRequest {
  readonly wheel: Wheel;
  readonly folder: string;
  readonly archive: string;
}

answerRequests(
  async ({ wheel, folder, archive }: WheelRequest, report: (progress: Progress) => void) => {
    await fetchWheel(wheel, folder, report, archive);
    return null;
  },
);
