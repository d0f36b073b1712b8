"""What Jinja2, as transformers sets it up, makes of small templates. Prints [[TEMPLATE, TEXT]], without those that fail."""
import itertools
import json
import random
import warnings

from transformers.utils.chat_template_utils import _compile_jinja_template

warnings.simplefilter("ignore")
draw = random.Random(12)


def rows(text):
    return [item.strip() for line in text.strip().splitlines() for item in line.split(" ; ")]


STRINGS = rows(r"""
'' ; 'a' ; ' Two  words ' ; "it's \"so\"\\" ; 'ΟΔΟΣ-straße 🌊x' ; 'a\nb\n\n c\r\n' ; '\x85\ufeff a,b,,a \x1f' ; '12' ; '-1.5e3' ; '\uffff'
""")
VALUES = STRINGS + rows("""
missing ; none ; true ; false ; 0 ; 3 ; -7 ; 7203948576102938475 ; 0.0 ; 12.0 ; 2.5 ; -0.125 ; 1e-7 ; 1e16
[] ; [3, 1, 2.0, 1] ; ['b', 'A', 'a', '🌊', '\\uffff'] ; [none, [true], {'é': 1e22}] ; () ; (1,) ; ('a', 2) ; {} ; {2: 'x', 1: none}
{'b': 1, '2': [], 'A': {'a': 12.0}} ; [{'a': 'y', 'n': 2}, {'a': 'X', 'n': 1}, {'a': 'x', 'n': 0}] ; [{'a': none}, {}]
""")
FILTERS = rows("""
abs ; batch(2)|list ; batch(3, 'x')|list ; capitalize ; center(7) ; center(8) ; count ; default('d') ; d('d', true) ; default(missing) is defined
dictsort ; dictsort(true, reverse=true) ; dictsort(by='value') ; e ; first ; float ; float(1) ; groupby('a') ; indent ; indent(2, true)
indent('>', blank=true) ; int ; int(5) ; items|list ; join ; join(', ') ; join('-', attribute='a') ; last ; length ; list ; lower ; upper
map('string')|list ; map('replace', 'a', 'b')|join ; map(attribute='a')|list ; map(attribute='a', default=1)|list ; max ; min ; max(attribute='n')
reject|list ; reject('string')|list ; rejectattr('a', 'none')|list ; replace('a', 'b') ; replace('', '-', 2) ; replace(1, 2) ; reverse|list
round ; round(2) ; round(1, 'floor') ; round(0, 'ceil') ; safe ; select|list ; select('in', [1, 'a'])|list ; select('>', 1)|list ; select('odd')|list
list|select and 'true' ; selectattr('n')|list ; selectattr('a', 'equalto', 'x')|list ; selectattr('a', 'defined')|first ; sort ; sort(true) ; sort(attribute='a,n')
sort(case_sensitive=true) ; string ; sum ; sum('n', 1) ; title ; tojson ; tojson(indent=2) ; tojson(indent=0) ; tojson(true, '\\t') ; tojson(sort_keys=true)
tojson(separators=(',', ':'), ensure_ascii=false) ; trim ; trim('a ') ; truncate(6, leeway=0) ; truncate(5, true, '…', 0) ; unique|list ; wordcount
""")
TESTS = rows("""
boolean ; callable ; defined ; divisibleby 3 ; even ; odd ; false ; true ; float ; integer ; iterable ; lower ; upper ; mapping ; none ; number
sameas false ; sequence ; string ; undefined ; not eq(3) ; ne 'a' ; ge 3 ; in [3, 'a']
""")
ACCESSES = rows("""
.a ; .0 ; .get('b') ; .get('z', 1) ; .get('z', missing) ; .items()|list ; .keys()|list ; .values()|list ; .copy() ; .count(1) ; .index(1) ; .length
.constructor ; .append is defined ; ['items'] is defined ; [missing] ; [none] ; [0] ; [-1] ; [9] ; [1:] ; [:-1] ; [::-1] ; [::2] ; [-2:0:-1] ; [9:-9:-2] ; [none:2]
""")
METHODS = rows("""
capitalize() ; center(9, '*') ; count('a') ; count('') ; endswith(('x', ' ')) ; find('x') ; find('a', 2) ; find('a', -4, -1) ; rfind('a') ; index('a') ; isalnum()
isalpha() ; isdigit() ; islower() ; isspace() ; isupper() ; join(['1', '2']) ; ljust(4) ; rjust(4, '.') ; lower() ; upper() ; title() ; strip() ; lstrip() ; rstrip()
strip('x🌊a') ; partition(',') ; rpartition(',') ; removeprefix('a') ; removesuffix('x') ; replace(',', '$&', 1) ; split() ; split(none, 1) ; split(',')
split(',', maxsplit=1) ; rsplit(',', 1) ; rsplit(none, 1) ; splitlines() ; splitlines(true) ; startswith('a') ; startswith('b', 2) ; zfill(8)
""")
FORMATS = rows("""
'%s|%r' % (V, V) ; '%5d|%-4s|%03d%%' % (V, V, V) ; '%.2f'|format(V) ; '%(a)s' % {'a': V} ; '{}|{!r}|{{}}'.format(V, V) ; '{0:>6}|{a:*^7}'.format(V, a=V)
'{:,.1f}'.format(V) ; '{:+06d}'.format(V) ; -V ; not V ; V if V ; [V]
""")
OPERATORS = "+ - * / // % ** ~ == != < <= > >= in and or".split() + ["not in"]
SMALL = ["0", "2", "-3", "1.5", "true", "'a'", "[2]", "missing"]

STATEMENTS = rows(r"""
{% for x in 'abc' %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}{{ loop.revindex0 }}{{ loop.first }}{{ loop.last }}{{ loop.length }}{% endfor %}
{% for x in [none, 1, 1] %}{{ loop.previtem }}|{{ loop.nextitem is defined }}{{ loop.cycle('a', 'b') }}{{ loop.changed(x) }}{% endfor %}
{% for x in range(9) if x is odd %}{{ x }}{{ loop.last }}{% else %}none{% endfor %}{% for x in [] %}{% else %}none{% endfor %}
{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x > 3 %}{% break %}{% else %}{{ x }}{% endif %}.{% endfor %}
{% for x in [1] %}{% break %}{% else %}else{% endfor %}{% for x in [1] %}{% continue %}{% else %}else{% endfor %}
{% for k, (a, b) in {'k': [1, 2]}.items() %}{{ k, a, b }}{% endfor %}{% for x in 1, 2: %}{{ x }}{% endfor %}
{% set a = 1 %}{% for x in 'ab' %}{{ a }}{% set a = a + 1 %}{{ a }}{% endfor %}{{ a }}{% if true %}{% set a = 5 %}{% endif %}{{ a }}
{% set ns = namespace({'a': 1}, b=none) %}{% for x in 'ab' %}{% set ns.a = ns.a + 1 %}{% endfor %}{{ ns.a }}{{ ns.b }}{{ ns['a'] }}{{ ns.c }}
{% set a, b = 1, 2 %}{% set c %}{% set a = 3 %}x{{ a }}{% endset %}{% set d | upper | trim %} y {% endset %}{{ a, b, c, d }}
{% macro m(a, b=a, c=none) %}{{ a }}{{ b }}{{ c }}{{ late }}{% endmacro %}{% set late = 1 %}{{ m() }}{{ m(1, c=2) }}{{ m(none, missing) }}{{ m(*[1, 2], **{'c': 3}) }}
{% macro m() %}{{ varargs }}{{ kwargs }}{{ x }}{% endmacro %}{% for x in 'a' %}{{ m(1, b=2) }}{% endfor %}
{% macro down(n) %}{{ n }}{{ down(n - 1) if n }}{% endmacro %}{{ down(3)|length }}
{% macro m() %}<{{ caller(1) }}>{% endmacro %}{% call(a) m() %}{{ a }}{% endcall %}
{% filter upper|replace('A', 'b') %}a{{ 'c' }}{% endfilter %}{% with a = 1, b = a %}{{ a }}{{ b }}{% endwith %}{{ a }}
{% generation %}{% set a = 1 %}x{% endgeneration %}{{ a }}{% if false %}{{ 1|unknown }}{% endif %}
{% set g = [1, 2]|select %}{{ g|list }}{{ g|list }}{% set j = joiner('|') %}{{ j() }}a{{ j() }}{% set c = cycler(1, 2) %}{{ c.next() }}{{ c.current }}
{{ range(3)|list }}{{ range(5, 0, -2)|list }}{{ range(2, 1)|list }}{{ dict([('a', 1)], b=2) }}{{ {'a': {'b': 1}} }}{{ [[1, 2]].0.1 }}
{{ 'a' "b" '\u00e9\x41\101\U0001F30A\d\'' }}{{ '%} }} {{' }}{{ 1_000 }} {{ 0x1f }} {{ 1E3 }} {{ [1,] }}{{ True }}{{ None }}
{{ strftime_now('%Y %y %m %d %-d %e %b %B %a %A %j %u %w %F %D %z%%') }}
""")


def layout():
    """Tags with every kind of white-space control, amid every kind of white space."""
    def gap():
        return "".join(draw.choices([" ", "\t", "\n", "\n", "\r\n", "\xa0", "\ufeff", "x", "-}", "%}"], k=draw.randint(0, 3)))

    def tag(opening, inside, closing):
        return gap() + opening + draw.choice(["", "", "-", "+"]) + f" {inside} " + draw.choice(["", "", "-", "+"]) + closing + gap()

    raw = tag("{%", "raw", "%}") + "{{ a }}" + tag("{%", "endraw", "%}")
    inner = draw.sample([tag("{{", "'%}\n {% v'", "}}"), tag("{#", "note", "#}"), raw], draw.randint(0, 2))
    return tag("{%", "if true", "%}") + "".join(inner) + tag("{%", "endif", "%}")


def chain():
    """Operators without brackets."""
    operands = [draw.choice(["", "", "", "-", "not "]) + draw.choice(SMALL) + draw.choice(["", "", "", "|string", " is number"]) for _ in range(3)]
    return f"{operands[0]} {draw.choice(OPERATORS)} {operands[1]} {draw.choice(OPERATORS + ['if true else'])} {operands[2]}"


# Jinja2 works out constant expressions as it compiles them, and then lets more pass. `unfolded` prevents that.
expressions = [
    *(f"({value})|{name}" for value, name in itertools.product(VALUES, FILTERS)),
    *(f"({value}) is {name}" for value, name in itertools.product(VALUES, TESTS)),
    *(f"(unfolded or {value}){access}" for value, access in itertools.product(VALUES, ACCESSES)),
    *(f"{text}.{method}" for text, method in itertools.product(STRINGS, METHODS)),
    *(form.replace("V", f"({value})") for value, form in itertools.product(VALUES, FORMATS)),
    *(f"({draw.choice(VALUES)}) {operator} ({draw.choice(SMALL)})" for operator in OPERATORS * 120),
    *(chain() for _ in range(3000)),
]


def text_of(template):
    try:
        text = _compile_jinja_template(template).render()
    except Exception:
        return None
    # The root of a negative number is complex, which Stagecoach has no use for.
    return None if "j)" in text else text


cases = [(template, text_of(template)) for template in [f"{{{{ {item} }}}}" for item in expressions] + [layout() for _ in range(1000)]]
print(json.dumps([case for case in cases if case[1] is not None] + [(template, _compile_jinja_template(template).render()) for template in STATEMENTS]))
