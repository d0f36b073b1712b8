import { asStagecoachError } from '../../shared/errors.ts';
import type { JobStatus, Progress } from '../../shared/status.ts';

type Work = (signal: AbortSignal, onProgress: (progress: Progress) => void) => Promise<unknown>;

interface Job {
  status: JobStatus;
  readonly cancelling: AbortController;
}

/** Long work that a page has started. The host owns it, so it outlasts a reload, and every tab shows it. */
export class Jobs {
  private readonly jobs = new Map<string, Job>();

  /** Does nothing if that job is running. A failure stays listed until it is started again, or cancelled. */
  start(id: string, work: Work): void {
    if (this.jobs.get(id)?.status.error === null) return;
    const job: Job = {
      status: { id, progress: null, error: null },
      cancelling: new AbortController(),
    };
    const change = (news: Partial<JobStatus>): void =>
      void (job.status = { ...job.status, ...news });
    this.jobs.set(id, job);
    work(job.cancelling.signal, (progress) => change({ progress })).then(
      () => this.jobs.get(id) === job && this.jobs.delete(id),
      (error: unknown) => change({ error: asStagecoachError(error).toBody() }),
    );
  }

  cancel(id: string): void {
    this.jobs.get(id)?.cancelling.abort();
    this.jobs.delete(id);
  }

  status(): JobStatus[] {
    return [...this.jobs.values()].map(({ status }) => status);
  }
}
