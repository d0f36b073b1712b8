// The models that could be added: those in other programs' stores, and those of the catalogue.
import { describeSpeeds, formatSpeed, type CatalogueEntry } from '../../shared/catalogue.ts';
import { STORE_NAMES, type DiscoveredModel } from '../../shared/discover.ts';
import { formatSize } from '../../shared/sizes.ts';
import { TASK_MODELS } from '../../shared/task-models.ts';
import { tableOf } from './terminal.ts';

/** A word as a shell takes it. Only double quotes work in all of Windows' shells. */
function quoted(word: string): string {
  if (/^[\w./:-]+$/.test(word)) return word;
  return process.platform === 'win32' ? `"${word}"` : `'${word.replaceAll("'", "'\\''")}'`;
}

/** Paths are too long for a table, so each model gets lines of its own. */
export function describeDiscovered(models: readonly DiscoveredModel[]): string {
  if (models.length === 0) {
    return "Ollama, LM Studio and Hugging Face's cache hold no models here. If theirs are elsewhere, set OLLAMA_MODELS or HF_HOME.";
  }
  const describe = ({
    source,
    name,
    store,
    bytes,
    added,
    problem,
    notes,
  }: DiscoveredModel): string => {
    const state = problem
      ? [
          ...(source && source !== name ? [source] : []),
          `It can't be added. ${problem.message} ${problem.remedy}`,
        ]
      : [added === null ? `stagecoach add ${quoted(source)}` : `Added as ${added}.`, ...notes];
    const facts = [STORE_NAMES[store], ...(bytes > 0 ? [formatSize(bytes)] : [])];
    return [`${name} (${facts.join(', ')})`, ...state].join('\n  ');
  };
  return models
    .toSorted((a, b) => Number(a.problem !== null) - Number(b.problem !== null))
    .map(describe)
    .join('\n');
}

export function describeCatalogue(entries: readonly CatalogueEntry[]): string {
  const places = { this_pc: 'this PC', network: 'the network', nowhere: 'neither' };
  const listed = tableOf(entries, {
    SOURCE: ({ source }) => source,
    DOWNLOAD: (entry) => formatSize(entry.download_bytes),
    DISK: (entry) => formatSize(entry.stored_bytes),
    MEMORY: (entry) => formatSize(entry.memory_bytes),
    FITS: ({ fits }) => places[fits],
    SPEED: ({ tokens_per_s: speed }) => (speed === null ? '' : formatSpeed(speed)),
    '': (entry) =>
      [
        entry.starter && 'starter',
        entry.added !== null && 'added',
        entry.takes_pictures && 'pictures',
        !entry.has_been_run && 'untried',
        !entry.fits_disk && entry.added === null && 'disk too full',
      ]
        .filter(Boolean)
        .join(', '),
  });
  const starters = entries.filter(({ starter, added }) => starter && added === null);
  return [
    listed,
    '',
    describeSpeeds(entries),
    'An untried model has not been run with its real weights; its family has, with random ones.',
    ...starters.map(({ source }) => `To start with: stagecoach add ${source}`),
    '',
    tableOf(TASK_MODELS, {
      'FOR OTHER TASKS': ({ use }) => use,
      DOWNLOAD: ({ downloadBytes }) => formatSize(downloadBytes),
      SOURCE: ({ source }) => source,
    }),
  ].join('\n');
}
