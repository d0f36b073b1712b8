/** Parses JSON as Python writes it: with NaN and the infinities bare, which are read as null. */
export function parsePythonJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    const tokens = /"[^"\\]*(?:\\.[^"\\]*)*"?|NaN|-?Infinity/gs;
    return JSON.parse(text.replace(tokens, (token) => (token.startsWith('"') ? token : 'null')));
  }
}
