// The program that fetches a maker's package. As a child, it keeps TLS and its memory out of the host.
import type { Progress } from '../../../shared/status.ts';
import { answerRequests } from '../../programs/program.ts';
import { fetchWheel, type Wheel } from './wheel.ts';

export interface WheelRequest {
  readonly wheel: Wheel;
  readonly folder: string;
}

answerRequests(async ({ wheel, folder }: WheelRequest, report: (progress: Progress) => void) => {
  await fetchWheel(wheel, folder, report);
  return null;
});
