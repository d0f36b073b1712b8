// The media program. Decoders are large C libraries that read strangers' files, so they run here,
// where the host can limit and replace them.
import { raiseHeapLimit } from '../../../shared/heap-limit.ts';
import { answerRequests } from '../../programs/program.ts';
import { MEMORY_MIB } from './limits.ts';
import type { MediaRequest } from './media-program.ts';
import * as operations from './operations.ts';

// Pixels and samples are garbage at once.
raiseHeapLimit();
answerRequests(({ name, input }: MediaRequest) => operations[name](input as never), MEMORY_MIB);
