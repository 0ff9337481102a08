import pytest

from ggufkit.llamacpp.jinja import syntax_error

# tests/interop/test_loader.py gives both lists to llama.cpp.
PARSED = [
    "plain text, with }} and %} in it",
    "{# {{ #}{{- a.b[0][1:-1:2] | join(', ') | trim ~ 'x\\n' \"\\x41\" -}}",
    "{% for a, b in c if a is not none %}{{ b }}{% break %}{% else %}none{% endfor %}",
    "{% if not a and b not in [1 2,] %}1{% elif a is divisibleby 3 %}2{% else %}3{% endif %}",
    "{% set a = {'b': {'c': 1.5}} %}{% set d %}text{% endset %}{{ {'e': {'f': -a}}}}",
    "{% macro m(a, b=(1, 2)) %}{{ a if b else c if d }}{% endmacro %}{% call m(*e) %}{% endcall %}",
    "{% generation %}{% filter upper %}{{ '%}' }}{% endfilter %}{% endgeneration %}",
]
REFUSED = {
    "a\n{% if b %}\n": "line 3 ends where 'endif' belongs",
    "{% for a in b %}{% endif %}": "'endif' where a statement that llama.cpp knows, or 'endfor'",
    "{% if a %}{% else %}{% elif b %}{% endif %}": "has 'elif'",
    "{{ a + }}": "has '}}' where a value belongs",
    "{{ a b }}": "has 'b' where '}}' belongs",
    "{{ f(a }}": "where a value belongs",
    "{{ a %}": "where '}}' belongs",
    "{{ 'a }}": "a string that never ends",
    "{{ a ": "ends inside a tag",
    "{# a": "a comment that never ends",
    "{{ a && b }}": "a stray '&'",
    # The jinja2 package takes these.
    "{% raw %}{% endraw %}": "has 'raw'",
    "{%+ if a %}{% endif %}": "has '+'",
    "{{ 2 ** 3 }}": "has '**'",
    "{{ '\\u00e9' }}": "an escape that llama.cpp lacks",
    "{{ " + "(" * 2000 + "a" + ")" * 2000 + " }}": "nested too deeply",
}


@pytest.mark.parametrize("source", PARSED)
def test_llama_cpps_dialect_parses(source):
    assert syntax_error(source) is None


@pytest.mark.parametrize("source", REFUSED, ids=lambda source: source[:40])
def test_an_error_is_placed_and_named(source):
    assert REFUSED[source] in syntax_error(source)
