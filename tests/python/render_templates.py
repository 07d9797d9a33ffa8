"""Renders chats with Python's Jinja, set up as transformers documents it.

Reads `[[[name, source], ...], [variables, ...]]` and writes each template's outcomes by its name: the text, the
template's refusal, or null where Python itself fails.
"""

import json
import sys
from datetime import datetime

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Refusal(Exception):
    pass


def refuse(message):
    raise Refusal(message)


def outcome(template, variables):
    fixed = {"bos_token": "<s>", "eos_token": "</s>", "documents": None, "add_generation_prompt": True}
    try:
        return {"text": template.render(**fixed, **variables)}
    except Refusal as refusal:
        return {"refusal": str(refusal)}
    except (TemplateError, TypeError, AttributeError):
        return None


def outcomes(source, chats):
    # These tags only mark text for training.
    source = source.replace(" generation ", " if true ") if " endgeneration " in source else source
    template = jinja.from_string(source.replace(" endgeneration ", " endif "))
    return [outcome(template, variables) for variables in chats]


jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
jinja.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(value, ensure_ascii=ensure_ascii, **more)
jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().astimezone().strftime(form))
templates, chats = json.load(sys.stdin)
json.dump({name: outcomes(source, chats) for name, source in templates}, sys.stdout)
