export const LANGUAGES = {
  python: 'Python',
  javascript: 'JavaScript',
  powershell: 'PowerShell',
  curl: 'curl',
};
export type Language = keyof typeof LANGUAGES;

const forShell = (text: string): string => `'${text.replaceAll("'", `'\\''`)}'`;
// PowerShell also takes the curly quotes for single ones.
const forPowerShell = (text: string): string => `'${text.replace(/['‘’‚‛]/g, '$&$&')}'`;

/** A program that asks the model something. It holds a stand-in for the key, so it is safe to show. */
export function snippetOf(
  language: Language,
  address: string,
  model: string,
  needsKey: boolean,
): string {
  const key = needsKey ? 'YOUR_API_KEY' : 'none';
  const body = JSON.stringify({ model, messages: [{ role: 'user', content: 'Hello!' }] });
  switch (language) {
    case 'python':
      return `from openai import OpenAI

client = OpenAI(base_url="${address}", api_key="${key}")
reply = client.chat.completions.create(
    model=${JSON.stringify(model)},
    messages=[{"role": "user", "content": "Hello!"}],
)
print(reply.choices[0].message.content)`;
    case 'javascript':
      return `import OpenAI from "openai";

const client = new OpenAI({ baseURL: "${address}", apiKey: "${key}" });
const reply = await client.chat.completions.create({
  model: ${JSON.stringify(model)},
  messages: [{ role: "user", content: "Hello!" }],
});
console.log(reply.choices[0].message.content);`;
    case 'powershell':
      return `$body = ${forPowerShell(body)}
$reply = Invoke-RestMethod '${address}/chat/completions' -Method Post \`
  -Body $body -ContentType 'application/json; charset=utf-8'${needsKey ? ` \`\n  -Headers @{ Authorization = 'Bearer ${key}' }` : ''}
$reply.choices[0].message.content`;
    case 'curl':
      return `curl '${address}/chat/completions' \\
  -H 'Content-Type: application/json' \\${needsKey ? `\n  -H 'Authorization: Bearer ${key}' \\` : ''}
  -d ${forShell(body)}`;
  }
}
