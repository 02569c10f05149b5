import jinja2
import pytest

from miles.data.template_lookups import quicken
from tests.support.chat import byte_tokenizer

MESSAGES = [{"role": "user", "content": "a b", "items": "a key", "list": [1]}]


def render(source):
    return byte_tokenizer().apply_chat_template(MESSAGES, chat_template=source, tokenize=False)


def test_a_template_gives_the_same_text():
    source = "{% for m in messages %}{{ m.role, m.content.split(), m.gone is defined, m.items() | list }}{% endfor %}"
    plain = render(source)
    quicken(source)
    assert render(source) == render(source) == plain


@pytest.mark.parametrize("expression", ["m.list.count(1), m.list.append(2)", "m.content.__class__.mro()"])
def test_what_is_unsafe_stays_refused(expression):
    quicken(source := f"{{% set m = messages[0] %}}{{{{ {expression} }}}}")
    for _ in range(2):
        with pytest.raises(jinja2.exceptions.SecurityError):
            render(source)
