// Languages by their ISO 639 codes and by their English names.

/** Where Whisper's own name, which OpenAI's API gives, is not Unicode's. */
const WHISPER_NAMES = new Map(
  Object.entries({ bn: 'bengali', my: 'myanmar', nn: 'nynorsk', tl: 'tagalog' }),
);

/** In lower case, as in `french`. */
export function nameOfLanguage(code: string): string {
  const names = new Intl.DisplayNames('en', { type: 'language' });
  const name = WHISPER_NAMES.get(code) ?? (/^[a-z]{2,3}$/.test(code) ? names.of(code) : undefined);
  return name?.toLowerCase() ?? code;
}

/** Takes `fr`, `fr-CA`, `French`, or the token's text `<|fr|>`. */
export function languageNamed<Language extends { readonly code: string }>(
  languages: readonly Language[],
  said: string,
): Language | undefined {
  const name = said
    .toLowerCase()
    .replace(/^<\||\|>$|[-_].*/g, '')
    .trim();
  return (
    languages.find(({ code }) => code === name) ??
    languages.find(({ code }) => nameOfLanguage(code) === name)
  );
}
