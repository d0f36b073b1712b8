import { expect, test } from 'vitest';
import { readTemplate } from '../src/main/tasks/text/jinja/template.ts';

const textOf = (template: string) => readTemplate(template)(new Map());

test.each([
  [
    "{% for g in [{'k': 2}, {'k': 1}, {'k': 2}] | groupby('k') %}{{ g.grouper }}:{{ g.list | length }} {% endfor %}",
    '1:1 2:2 ',
  ],
  ["{{ ([{'k': 1}] | groupby('k'))[0] == (1, [{'k': 1}]) }}", 'True'],
  ["{{ {'a': 1} | attr('a') is defined }} {{ namespace(a=1) | attr('a') }}", 'False 1'],
  ['{% set odd = [1, 2, 3] | select("odd") %}{{ odd | first }}{{ odd | first }}', '13'],
  ["{{ [].constructor }}{{ {}['__proto__'] }}{{ range.call }}{{ ''.length }}{{ process }}", ''],
])("%s gives Jinja2's text", (template, text) => {
  expect(textOf(template)).toBe(text);
});

test('a number in another base is not read as a decimal', () => {
  expect(() => textOf("{{ '10' | int(0, 16) }}")).toThrow('base 10');
});
