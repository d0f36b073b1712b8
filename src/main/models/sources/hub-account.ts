// The program that asks the hub whose a token is. As a child, it keeps TLS and its memory out of the host.
import { answerRequests } from '../../programs/program.ts';
import { Hub } from './hub-requests.ts';
import type { HubToken } from './job.ts';

answerRequests((token: HubToken) => new Hub(token).account());
