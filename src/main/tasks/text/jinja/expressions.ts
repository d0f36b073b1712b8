// Reads Jinja's expressions. Each becomes a function that computes its value.
import { filterNamed, passes } from './filters.ts';
import { ARITHMETIC, attributeOf, COMPARISONS, itemOf, multiply, sliceOf } from './operators.ts';
import type { Tokens } from './tokens.ts';
import {
  asDict,
  asString,
  call,
  isTrue,
  itemsOf,
  table,
  Tuple,
  Undefined,
  type Value,
} from './values.ts';

/** The variables of a template, a macro or one turn of a loop. */
export class Scope {
  readonly variables = new Map<string, Value>();

  constructor(private readonly outer?: Scope) {}

  get(name: string): Value {
    const value = this.variables.get(name);
    if (value !== undefined) return value;
    return this.outer ? this.outer.get(name) : new Undefined(name);
  }
}

export type Expression = (scope: Scope) => Value;
type Arguments = (scope: Scope) => [positional: Value[], keywords: Map<string, Value>];
/** What follows a value and computes a new value from it: `.name`, `[0]`, `(…)`, `| filter` or `is test`. */
export type Suffix = (subject: Value, scope: Scope) => Value;

const CONSTANTS = table({ true: true, false: false, none: null });
const NO_ARGUMENTS: Arguments = () => [[], new Map()];
const NONE: Expression = () => null;

/** The expression `start`, with each suffix applied in turn. */
const followed = (start: Expression, suffixes: Suffix[]): Expression =>
  suffixes.length === 0
    ? start
    : (scope) => suffixes.reduce((value, suffix) => suffix(value, scope), start(scope));

/** One expression, or a tuple of several without brackets. */
export function readTuple(tokens: Tokens, read = readExpression): Expression {
  const first = read(tokens);
  if (!tokens.sees(',')) return first;
  const items = [first];
  while (tokens.takes(',') && ![')', '}}', '%}'].some((end) => tokens.sees(end)))
    items.push(read(tokens));
  return (scope) => Tuple.from(items, (item) => item(scope));
}

export function readExpression(tokens: Tokens): Expression {
  let expression = readOr(tokens);
  while (tokens.takes('if')) {
    const [chosen, condition] = [expression, readOr(tokens)];
    const otherwise = tokens.takes('else') ? readExpression(tokens) : () => new Undefined('else');
    expression = (scope) => (isTrue(condition(scope)) ? chosen(scope) : otherwise(scope));
  }
  return expression;
}

/** An expression without `if`. In `for x in list if x`, the `if` belongs to the loop. */
export function readOr(tokens: Tokens): Expression {
  return readLogic(tokens, 'or', () => readLogic(tokens, 'and', () => readNot(tokens)));
}

function readLogic(tokens: Tokens, word: 'and' | 'or', read: () => Expression): Expression {
  const first = read();
  const suffixes: Suffix[] = [];
  while (tokens.takes(word)) {
    const right = read();
    suffixes.push((left, scope) => (isTrue(left) === (word === 'or') ? left : right(scope)));
  }
  return followed(first, suffixes);
}

function readNot(tokens: Tokens): Expression {
  if (!tokens.takes('not')) return readComparison(tokens);
  const operand = readNot(tokens);
  return (scope) => !isTrue(operand(scope));
}

/** Reads operators of one table, each with its right side, for as long as they follow. */
function readOperations<Operator>(
  tokens: Tokens,
  operators: ReadonlyMap<string, Operator>,
  read: () => Expression,
): [Operator, Expression][] {
  const operations: [Operator, Expression][] = [];
  for (;;) {
    const found = [...operators].find(([sign]) => tokens.takes(...sign.split(' ')));
    if (!found) return operations;
    operations.push([found[1], read()]);
  }
}

/** As in Python, `a < b < c` is `a < b and b < c`. */
function readComparison(tokens: Tokens): Expression {
  const first = readArithmetic(tokens);
  const chain = readOperations(tokens, COMPARISONS, () => readArithmetic(tokens));
  if (chain.length === 0) return first;
  return (scope) => {
    let left = first(scope);
    return chain.every(([holds, right]) => holds(left, (left = right(scope))));
  };
}

function readArithmetic(tokens: Tokens, level = 0): Expression {
  const operators = ARITHMETIC[level];
  if (!operators) return followed(readSigned(tokens), readFilters(tokens));
  const read = (): Expression => readArithmetic(tokens, level + 1);
  const first = read();
  const operations = readOperations(tokens, operators, read);
  if (operations.length === 0) return first;
  return (scope) =>
    operations.reduce((left, [operator, right]) => operator(left, right(scope)), first(scope));
}

function readSigned(tokens: Tokens): Expression {
  if (tokens.takes('+')) return readSigned(tokens);
  if (!tokens.takes('-')) return readAccess(tokens);
  const operand = readSigned(tokens);
  return (scope) => multiply(operand(scope), -1n);
}

/** A value with the attributes, items and calls that follow it. */
function readAccess(tokens: Tokens): Expression {
  const start = readPrimary(tokens);
  const suffixes: Suffix[] = [];
  for (;;) {
    if (tokens.takes('.')) {
      const key = tokens.peek().kind === 'number' ? BigInt(tokens.next().text) : tokens.name();
      suffixes.push((owner) => attributeOf(owner, key));
    } else if (tokens.takes('[')) suffixes.push(readSubscript(tokens));
    else if (tokens.sees('(')) {
      const values = readArguments(tokens);
      suffixes.push((callee, scope) => call(callee, ...values(scope)));
    } else return followed(start, suffixes);
  }
}

function readSubscript(tokens: Tokens): Suffix {
  const read = (): Expression =>
    tokens.sees(':') || tokens.sees(']') ? NONE : readExpression(tokens);
  const key = read();
  const bounds = [key];
  while (tokens.takes(':')) bounds.push(read());
  tokens.expect(']');
  if (bounds.length === 1) return (owner, scope) => itemOf(owner, key(scope));
  const [, stop = NONE, step = NONE] = bounds;
  return (whole, scope) => sliceOf(whole, key(scope), stop(scope), step(scope));
}

function readPrimary(tokens: Tokens): Expression {
  if (tokens.peek().kind === 'string') {
    let text = '';
    while (tokens.peek().kind === 'string') text += tokens.next().text;
    return () => text;
  }
  if (tokens.peek().kind === 'number') {
    const digits = tokens.next().text.replaceAll('_', '');
    const number = /^\d+[.e]/i.test(digits) ? Number(digits) : BigInt(digits);
    return () => number;
  }
  if (tokens.takes('(', ')')) return () => new Tuple();
  if (tokens.takes('(')) {
    const inner = readTuple(tokens);
    tokens.expect(')');
    return inner;
  }
  if (tokens.takes('[')) {
    const items = tokens.list(']', () => readExpression(tokens));
    return (scope) => items.map((item) => item(scope));
  }
  if (tokens.takes('{')) {
    const pairs = tokens.list('}', () => {
      const key = readExpression(tokens);
      tokens.expect(':');
      return [key, readExpression(tokens)] as const;
    });
    return (scope) => new Map(pairs.map(([key, item]) => [key(scope), item(scope)]));
  }
  if (!tokens.seesName()) throw tokens.unexpected('a value');
  const name = tokens.name();
  // Each may also start with a capital, as in Python.
  const constant = CONSTANTS.get(name.replace(/^[TFN]/, (capital) => capital.toLowerCase()));
  return constant === undefined ? (scope) => scope.get(name) : () => constant;
}

export function readArguments(tokens: Tokens): Arguments {
  if (!tokens.takes('(')) return NO_ARGUMENTS;
  const parts = tokens.list(')', () => {
    const spread = ['*', '**'].find((sign) => tokens.takes(sign));
    const name =
      tokens.seesName() && tokens.sees(tokens.peek().text, '=') ? tokens.name() : undefined;
    if (name !== undefined) tokens.expect('=');
    return { spread, name, expression: readExpression(tokens) };
  });
  return (scope) => {
    const [positional, keywords] = NO_ARGUMENTS(scope);
    for (const { spread, name, expression } of parts) {
      const value = expression(scope);
      if (spread === '**')
        for (const [key, item] of asDict(value)) keywords.set(asString(key), item);
      else if (name !== undefined) keywords.set(name, value);
      else positional.push(...(spread ? itemsOf(value) : [value]));
    }
    return [positional, keywords];
  };
}

/** The filters and tests that follow a value. */
export function readFilters(tokens: Tokens): Suffix[] {
  const suffixes: Suffix[] = [];
  for (;;) {
    if (tokens.takes('|')) suffixes.push(readFilter(tokens));
    else if (tokens.takes('is')) suffixes.push(readTest(tokens));
    else return suffixes;
  }
}

export function readFilter(tokens: Tokens): Suffix {
  const [name, values] = [tokens.name(), readArguments(tokens)];
  return (subject, scope) => filterNamed(name)(subject, ...values(scope));
}

function readTest(tokens: Tokens): Suffix {
  const [isNegated, name] = [tokens.takes('not'), tokens.name()];
  // One argument needs no brackets, as in `is divisibleby 3`.
  const isBare = tokens.seesName()
    ? !['and', 'or', 'if', 'else'].some((word) => tokens.sees(word))
    : ['string', 'number'].includes(tokens.peek().kind) || tokens.sees('[') || tokens.sees('{');
  const bare = isBare ? readAccess(tokens) : undefined;
  const values = readArguments(tokens);
  return (subject, scope) =>
    passes(name, subject, bare ? [bare(scope)] : values(scope)[0]) !== isNegated;
}
