// The ways in which models set their thoughts apart, and how to tell from a template which one is used.

export interface ThoughtStyle {
  readonly begin: string;
  readonly end: string;
  /** What may stand before the answer that follows. */
  readonly beforeAnswer?: string;
  /** Markers that are dropped from a free answer that follows thoughts. */
  readonly dropped?: readonly string[];
  /** Whether thoughts may also come later in an answer, whatever the prompt says. */
  readonly recurs?: boolean;
  /** Whether the model thinks only if the prompt tells it these markers. */
  readonly isTaught?: boolean;
}

export const THINK_TAGS: ThoughtStyle = { begin: '<think>', end: '</think>' };

/** Each style with the text that gives it away in a template. */
const STYLES: readonly (readonly [sign: string, ThoughtStyle])[] = [
  // Gemma 4
  [
    '<channel|>',
    { begin: '<|channel>thought', end: '<channel|>', dropped: ['<channel|>'], recurs: true },
  ],
  // Mistral
  ['[/THINK]', { begin: '[THINK]', end: '[/THINK]' }],
  // Granite 3.3
  [
    '<response></response>',
    { ...THINK_TAGS, beforeAnswer: '<response>', dropped: ['</response>'], isTaught: true },
  ],
  // Granite 3.2
  [
    'Here is my thought process:',
    {
      begin: 'Here is my thought process:',
      end: 'Here is my response:',
      beforeAnswer: ' ',
      isTaught: true,
    },
  ],
];

export function thoughtStyleOf(template: string): ThoughtStyle {
  return STYLES.find(([sign]) => template.includes(sign))?.[1] ?? THINK_TAGS;
}

/**
 * Whether an answer starts with thoughts:
 * - `begun`: the prompt has begun them
 * - `maybe`: the model decides
 * - `unlikely`: nothing shows that the model can think. Some do all the same, but a constraint leaves no room for it.
 * - `never`: the prompt has ended them, or goes on with an answer
 */
export type Thinking = 'begun' | 'maybe' | 'unlikely' | 'never';

/** `continued` is the text so far of a message that the model goes on with. */
export function thinkingAfter(
  prompt: string,
  continued: string,
  { begin, end, isTaught }: ThoughtStyle,
  canThink: boolean,
): Thinking {
  const last = prompt.trimEnd();
  if (last.endsWith(begin) || continued.lastIndexOf(begin) > continued.lastIndexOf(end))
    return 'begun';
  if (last.endsWith(end) || continued.trim() !== '') return 'never';
  return (isTaught ? prompt.includes(begin) : canThink) ? 'maybe' : 'unlikely';
}
