// What to type into each client, so that it uses a model of this host. docs/connect.md has the same.

export interface Connection {
  /** The host's address, without `/v1`. */
  readonly url: string;
  readonly model: string;
  /** In tokens. Undefined for a peer's model that has not been used here. */
  readonly context: number | undefined;
  readonly needsKey: boolean;
}

export interface Client {
  readonly name: string;
  readonly steps: string;
  /** What the text is, such as a file's name. */
  readonly label: string;
  /** It holds a stand-in for the key, so it is safe to show. */
  readonly text: (connection: Connection) => string;
  /** Whether its own instructions and tools take most of a small context. */
  readonly isAgent?: boolean;
  /** Set if the tests don't run it. */
  readonly isUntried?: boolean;
}

const keyOf = ({ needsKey }: Connection): string => (needsKey ? 'YOUR_API_KEY' : 'none');
/** JSON's strings are also those of TOML, YAML and Python. */
const quoted = (text: string): string => JSON.stringify(text);
const lines = (...all: (string | false)[]): string =>
  all.filter((line) => line !== false).join('\n');

export const CLIENTS = {
  codex: {
    name: 'Codex',
    steps: 'Put this at the start of .codex/config.toml in your home folder, and start codex.',
    label: 'config.toml',
    isAgent: true,
    text: (to) =>
      lines(
        `model = ${quoted(to.model)}`,
        'model_provider = "stagecoach"',
        to.context !== undefined && `model_context_window = ${to.context}`,
        'web_search = "disabled"',
        'model_providers.stagecoach.name = "Stagecoach"',
        `model_providers.stagecoach.base_url = "${to.url}/v1"`,
        to.needsKey &&
          `model_providers.stagecoach.http_headers.Authorization = "Bearer ${keyOf(to)}"`,
      ),
  },
  claude: {
    name: 'Claude Code',
    steps: 'Save this as stagecoach.json, and start: claude --settings stagecoach.json',
    label: 'stagecoach.json',
    isAgent: true,
    text(to) {
      const env = {
        ANTHROPIC_BASE_URL: to.url,
        ANTHROPIC_AUTH_TOKEN: keyOf(to),
        ANTHROPIC_MODEL: to.model,
        ANTHROPIC_DEFAULT_HAIKU_MODEL: to.model,
        ANTHROPIC_DEFAULT_SONNET_MODEL: to.model,
        ANTHROPIC_DEFAULT_OPUS_MODEL: to.model,
        CLAUDE_CODE_MAX_CONTEXT_TOKENS: to.context?.toString(),
        CLAUDE_CODE_MAX_OUTPUT_TOKENS: '4096',
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: '1',
      };
      return JSON.stringify({ env }, null, 2);
    },
  },
  continue: {
    name: 'Continue',
    steps: 'Add this model to .continue/config.yaml in your home folder.',
    label: 'config.yaml',
    isUntried: true,
    text: (to) =>
      lines(
        'models:',
        `  - name: ${quoted(to.model)}`,
        '    provider: openai',
        `    model: ${quoted(to.model)}`,
        `    apiBase: ${to.url}/v1`,
        `    apiKey: ${keyOf(to)}`,
        '    roles: [chat, edit, apply]',
        '    capabilities: [tool_use]',
        to.context !== undefined &&
          `    defaultCompletionOptions: { contextLength: ${to.context} }`,
      ),
  },
  webui: {
    name: 'Open WebUI',
    steps:
      'In its admin settings, under Connections, add an OpenAI connection. From Docker, the address’s host is host.docker.internal, and this PC must listen beyond loopback, with an API key.',
    label: 'Connection',
    isUntried: true,
    text: (to) => lines(`URL: ${to.url}/v1`, `Key: ${keyOf(to)}`),
  },
  langchain: {
    name: 'LangChain',
    steps:
      'Install langchain-openai. ChatAnthropic and ChatOllama work too, at the addresses above.',
    label: 'Python',
    text: (to) =>
      lines(
        'from langchain_openai import ChatOpenAI',
        '',
        `chat = ChatOpenAI(model=${quoted(to.model)}, base_url="${to.url}/v1", api_key="${keyOf(to)}")`,
        'print(chat.invoke("Hello!").text)',
      ),
  },
  openai: {
    name: 'OpenAI’s SDK',
    steps: 'Install openai. In JavaScript, the options are baseURL and apiKey.',
    label: 'Python',
    text: (to) =>
      lines(
        'from openai import OpenAI',
        '',
        `client = OpenAI(base_url="${to.url}/v1", api_key="${keyOf(to)}")`,
        `reply = client.responses.create(model=${quoted(to.model)}, input="Hello!")`,
        'print(reply.output_text)',
      ),
  },
  anthropic: {
    name: 'Anthropic’s SDK',
    steps: 'Install anthropic. In JavaScript, the options are baseURL and apiKey.',
    label: 'Python',
    text: (to) =>
      lines(
        'from anthropic import Anthropic',
        '',
        `client = Anthropic(base_url="${to.url}", api_key="${keyOf(to)}")`,
        'messages = [{"role": "user", "content": "Hello!"}]',
        `reply = client.messages.create(model=${quoted(to.model)}, max_tokens=1024, messages=messages)`,
        'print(reply.content[-1].text)',
      ),
  },
  ollama: {
    name: 'Ollama’s SDK',
    steps: 'Install ollama. In JavaScript, the options are host and headers.',
    label: 'Python',
    text: (to) =>
      lines(
        'from ollama import Client',
        '',
        `client = Client("${to.url}"${to.needsKey ? `, headers={"Authorization": "Bearer ${keyOf(to)}"}` : ''})`,
        `reply = client.chat(${quoted(to.model)}, [{"role": "user", "content": "Hello!"}])`,
        'print(reply.message.content)',
      ),
  },
} satisfies Record<string, Client>;
