import type { ReactNode } from 'react';
import type { TaskName } from '../../shared/tasks.ts';
import { EmbeddingForm } from './embedding.tsx';
import { EntitiesForm } from './entities.tsx';
import type { FormProperties } from './form-parts.tsx';
import { DetectionForm, ImageClassificationForm } from './pictures.tsx';
import { RankingForm } from './ranking.tsx';
import { SpeechForm } from './speech.tsx';
import { TextClassificationForm } from './text-classification.tsx';
import { TranscriptionForm } from './transcription.tsx';

/** Each task's form, and the title of its card. */
export const FORMS: Record<
  TaskName,
  { title: string; Form: (properties: FormProperties) => ReactNode }
> = {
  'feature-extraction': { title: 'Try it on text', Form: EmbeddingForm },
  'text-ranking': { title: 'Rank documents', Form: RankingForm },
  'text-classification': { title: 'Classify a text', Form: TextClassificationForm },
  'token-classification': { title: 'Find entities in a text', Form: EntitiesForm },
  'image-classification': { title: 'Classify a picture', Form: ImageClassificationForm },
  'object-detection': { title: 'Find things in a picture', Form: DetectionForm },
  'automatic-speech-recognition': { title: 'Transcribe speech', Form: TranscriptionForm },
  'text-to-speech': { title: 'Read a text aloud', Form: SpeechForm },
};
