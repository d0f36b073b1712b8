// Jinja, as transformers sets it up for chat templates, which compute with Python's values.
//
// Neither JavaScript port would do. With tools and calls, @huggingface/jinja 0.5 and minijinja-js 2.11
// each failed, or made another prompt than Jinja2, with over 70 of 85 published templates. They print
// True, None and 12.0 otherwise, lose big integers or the order of keys, and have no hook to mend that.
// Nor can we use just the parser of @huggingface/jinja: it strips the wrong white space, and
// refuses `is divisibleby 3` and 1e-7.
import { at } from '../../../../shared/lists.ts';
import {
  readArguments,
  readExpression,
  readFilter,
  readFilters,
  readOr,
  readTuple,
  Scope,
  type Expression,
  type Suffix,
} from './expressions.ts';
import { GLOBALS } from './globals.ts';
import { str } from './printing.ts';
import { Tokens } from './tokens.ts';
import {
  call,
  equals,
  expected,
  isTrue,
  itemsOf,
  Namespace,
  table,
  Tuple,
  Undefined,
  type Callable,
  type Dict,
  type Value,
} from './values.ts';

type Jump = 'break' | 'continue' | undefined;
/** Adds its text to `output`. */
type Statement = (scope: Scope, output: string[]) => Jump;
/** The left side of an assignment. It stores a value in a scope. */
type Target = (scope: Scope, value: Value) => unknown;

function textOf(statement: Statement, scope: Scope): string {
  const output: string[] = [];
  statement(scope, output);
  return output.join('');
}

const printing =
  (expression: Expression): Statement =>
  (scope, output) =>
    void output.push(str(expression(scope)));

/** Reads up to the end of the template, or to a tag that starts with one of `ends`. */
function readStatements(tokens: Tokens, ...ends: string[]): Statement {
  const statements: Statement[] = [];
  while (tokens.peek().kind !== 'end' && !ends.some((end) => tokens.sees('{%', end))) {
    if (tokens.takes('{{')) {
      statements.push(printing(readTuple(tokens)));
      tokens.expect('}}');
    } else if (tokens.takes('{%')) {
      const read = TAGS.get(tokens.peek().text);
      if (!read)
        throw tokens.unexpected(ends.length > 0 ? `"${ends.join('" or "')}"` : 'a known tag');
      tokens.next();
      statements.push(read(tokens));
      tokens.expect('%}');
    } else {
      const { text } = tokens.next();
      statements.push(printing(() => text));
    }
  }
  return (scope, output) => {
    for (const statement of statements) {
      const jump = statement(scope, output);
      if (jump) return jump;
    }
    return undefined;
  };
}

/** Reads from the end of an opening tag to the name of the tag that closes it, and returns that name too. */
function readBody(tokens: Tokens, ...ends: string[]): [body: Statement, end: string] {
  tokens.takes(':');
  tokens.expect('%}');
  const body = readStatements(tokens, ...ends);
  if (!tokens.takes('{%')) throw tokens.unexpected(`"${ends.join('" or "')}"`);
  return [body, tokens.name()];
}

function readTarget(tokens: Tokens): Target {
  const readOne = (): Target => {
    if (tokens.takes('(')) {
      const inner = readTarget(tokens);
      tokens.expect(')');
      return inner;
    }
    const name = tokens.name();
    if (!tokens.takes('.')) return (scope, value) => scope.variables.set(name, value);
    const attribute = tokens.name();
    return (scope, value) => {
      const owner = scope.get(name);
      if (!(owner instanceof Namespace)) throw expected('a namespace', owner);
      owner.attributes.set(attribute, value);
    };
  };
  const first = readOne();
  const targets = [first];
  while (tokens.takes(',')) targets.push(readOne());
  if (targets.length === 1) return first;
  return (scope, value) => {
    const items = itemsOf(value);
    if (items.length !== targets.length)
      throw new Error(`${items.length} values were given to ${targets.length} names`);
    targets.forEach((target, index) => target(scope, items[index] ?? null));
  };
}

function readIf(tokens: Tokens): Statement {
  const condition = readTuple(tokens);
  const [body, end] = readBody(tokens, 'elif', 'else', 'endif');
  let otherwise: Statement | undefined;
  if (end === 'elif') otherwise = readIf(tokens);
  else if (end === 'else') [otherwise] = readBody(tokens, 'endif');
  return (scope, output) => (isTrue(condition(scope)) ? body : otherwise)?.(scope, output);
}

/** Returns a function that makes the variable `loop` for the turn with a given index. */
function loopOver(items: Value[]): (index: number) => Namespace {
  let seen: Value = null;
  const changed: Callable = (values) => !equals(seen, (seen = values));
  return (index) => {
    const attributes = table<Value>({
      index: BigInt(index + 1),
      index0: BigInt(index),
      revindex: BigInt(items.length - index),
      revindex0: BigInt(items.length - index - 1),
      first: index === 0,
      last: index === items.length - 1,
      length: BigInt(items.length),
      depth: 1n,
      depth0: 0n,
      previtem: index > 0 ? at(items, index - 1) : new Undefined('previtem'),
      nextitem: index < items.length - 1 ? at(items, index + 1) : new Undefined('nextitem'),
      cycle: (values) => values[index % values.length] ?? null,
      changed,
    });
    return new Namespace(new Map(attributes));
  };
}

function readFor(tokens: Tokens): Statement {
  const target = readTarget(tokens);
  tokens.expect('in');
  const source = readTuple(tokens, readOr);
  const condition = tokens.takes('if') ? readExpression(tokens) : undefined;
  const [body, end] = readBody(tokens, 'else', 'endfor');
  const [otherwise] = end === 'else' ? readBody(tokens, 'endfor') : [];
  return (scope, output) => {
    const scopeOf = (item: Value): Scope => {
      const inner = new Scope(scope);
      target(inner, item);
      return inner;
    };
    const items = itemsOf(source(scope)).filter(
      (item) => !condition || isTrue(condition(scopeOf(item))),
    );
    const loopAt = loopOver(items);
    // Jinja2 runs `else` unless some turn has reached the end of the body.
    let hasFinishedTurn = false;
    for (const [index, item] of items.entries()) {
      const inner = scopeOf(item);
      inner.variables.set('loop', loopAt(index));
      const jump = body(inner, output);
      if (jump === 'break') break;
      hasFinishedTurn ||= jump === undefined;
    }
    return hasFinishedTurn ? undefined : otherwise?.(new Scope(scope), output);
  };
}

/** The text of a body, passed through filters. */
function readFiltered(tokens: Tokens, filters: Suffix[], end: string): Expression {
  const [body] = readBody(tokens, end);
  return (scope) =>
    filters.reduce<Value>((value, filter) => filter(value, scope), textOf(body, new Scope(scope)));
}

function readSet(tokens: Tokens): Statement {
  const target = readTarget(tokens);
  const value = tokens.takes('=')
    ? readTuple(tokens)
    : readFiltered(tokens, readFilters(tokens), 'endset');
  return (scope) => void target(scope, value(scope));
}

function readWith(tokens: Tokens): Statement {
  const settings: [Target, Expression][] = [];
  while (!tokens.sees('%}')) {
    const target = readTarget(tokens);
    tokens.expect('=');
    settings.push([target, readExpression(tokens)]);
    tokens.takes(',');
  }
  const [body] = readBody(tokens, 'endwith');
  return (scope, output) => {
    const inner = new Scope(scope);
    for (const [target, value] of settings) target(inner, value(scope));
    return body(inner, output);
  };
}

interface Parameter {
  readonly name: string;
  readonly otherwise: Expression;
}

function readParameters(tokens: Tokens): Parameter[] {
  if (!tokens.takes('(')) return [];
  return tokens.list(')', () => {
    const name = tokens.name();
    const otherwise = tokens.takes('=') ? readExpression(tokens) : () => new Undefined(name);
    return { name, otherwise };
  });
}

function macroOf(parameters: Parameter[], body: Statement, outer: Scope): Callable {
  return (positional, keywords) => {
    const scope = new Scope(outer);
    const others: Dict = new Map(keywords);
    const taken = (name: string): Value | undefined =>
      others.delete(name) ? keywords.get(name) : undefined;
    for (const [index, { name, otherwise }] of parameters.entries()) {
      const given = index < positional.length ? positional[index] : taken(name);
      scope.variables.set(name, given === undefined ? otherwise(scope) : given);
    }
    const caller = taken('caller');
    if (caller) scope.variables.set('caller', caller);
    const extras = { varargs: Tuple.from(positional.slice(parameters.length)), kwargs: others };
    for (const [name, value] of Object.entries(extras))
      if (!scope.variables.has(name)) scope.variables.set(name, value);
    return textOf(body, scope);
  };
}

function readMacro(tokens: Tokens): Statement {
  const [name, parameters] = [tokens.name(), readParameters(tokens)];
  const [body] = readBody(tokens, 'endmacro');
  return (scope) => void scope.variables.set(name, macroOf(parameters, body, scope));
}

function readCall(tokens: Tokens): Statement {
  const [parameters, name, values] = [readParameters(tokens), tokens.name(), readArguments(tokens)];
  const [body] = readBody(tokens, 'endcall');
  return printing((scope) => {
    const [positional, keywords] = values(scope);
    keywords.set('caller', macroOf(parameters, body, scope));
    return call(scope.get(name), positional, keywords);
  });
}

const TAGS: ReadonlyMap<string, (tokens: Tokens) => Statement> = table({
  break: () => () => 'break',
  call: readCall,
  continue: () => () => 'continue',
  filter: (tokens) =>
    printing(readFiltered(tokens, [readFilter(tokens), ...readFilters(tokens)], 'endfilter')),
  for: readFor,
  // transformers' own tag, which marks the assistant's text for training.
  generation: (tokens) => printing(readFiltered(tokens, [], 'endgeneration')),
  if: readIf,
  macro: readMacro,
  set: readSet,
  with: readWith,
});

export type Template = (variables: Dict) => string;

export function readTemplate(source: string): Template {
  const body = readStatements(new Tokens(source));
  return (variables) => {
    const scope = new Scope();
    for (const [name, value] of [...GLOBALS, ...variables]) scope.variables.set(str(name), value);
    return textOf(body, scope);
  };
}
