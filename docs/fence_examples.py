"""Shows the examples at the end of docstrings as code in the API reference."""

import re
import textwrap

import griffe

EXAMPLE = re.compile(r"^Example:\n(.*)", re.MULTILINE | re.DOTALL)


def fenced(match):
    return f"```pycon\n{textwrap.dedent(match[1])}\n```"


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(fenced, obj.docstring.value)
