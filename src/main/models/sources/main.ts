// The import program: a child process, so that the host neither stalls nor keeps the memory.
import { answerRequests } from '../../programs/program.ts';
import { importModel } from './import-model.ts';
import type { ImportRequest, Report } from './job.ts';

const REPORT_INTERVAL_MS = 100;

function throttle(report: Report): Report {
  let last = { text: '', atMs: 0 };
  return (progress) => {
    if (progress.text === last.text && performance.now() - last.atMs < REPORT_INTERVAL_MS) return;
    last = { text: progress.text, atMs: performance.now() };
    report(progress);
  };
}

answerRequests((request: ImportRequest, send: Report) => importModel(request, throttle(send)));
