"""The chosen prompt in the formats of other tools."""

import json
import re
from collections.abc import Callable
from typing import Any

import yaml

from ameicl.data.task import Example
from ameicl.data.template import Template, escape
from ameicl.errors import InputError
from ameicl.run.result import Result


def _template(result: Result) -> Template:
    return Template(str(result.task.template))


def _body(result: Result, example: Example) -> str:
    text = _template(result).render(example.fields)
    return text.strip() if result.about["settings"]["chat"] else text


def _identifiers(result: Result) -> dict[str, str]:
    """Template fields as names that other tools accept, none of them `answer`."""
    names: dict[str, str] = {}
    for field in _template(result).fields:
        name = re.sub(r"\W+", "_", field, flags=re.ASCII).strip("_")
        name = name if name[:1].isalpha() else f"field_{name}"
        while name == "answer" or name in names.values():
            name += "_in"
        names[field] = name
    return names


def _record(result: Result, example: Example) -> dict[str, str]:
    fields = {name: example.fields[field] for field, name in _identifiers(result).items()}
    return fields | {"answer": str(example.label)}


def _space(result: Result) -> str:
    return "" if _template(result).source.endswith("\n") else " "


def _opening(result: Result) -> str:
    return f"{result.task.instruction}\n\n" if result.task.instruction else ""


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def text(result: Result) -> str:
    """The whole prompt as a Python format string, with the template's fields to fill in."""
    return escape(result.prompt) + _query(result) + escape(result.about["query_ending"])


def _query(result: Result) -> str:
    names, parts = _identifiers(result), _template(result).parts
    return "".join(f"{{{names[part]}}}" if i % 2 else escape(part) for i, part in enumerate(parts))


def messages(result: Result) -> str:
    turns = []
    for example in result.demonstrations:
        turns.append({"role": "user", "content": _body(result, example)})
        turns.append({"role": "assistant", "content": str(example.label)})
    if result.about["settings"]["chat"] and not result.about["system_role"]:
        turns[0]["content"] = _opening(result) + turns[0]["content"]
    elif result.task.instruction:
        turns.insert(0, {"role": "system", "content": result.task.instruction})
    return _json(turns)


def langchain(result: Result) -> str:
    """Arguments of `FewShotPromptTemplate`, which formats the joined text a second time."""
    records = (_record(result, example) for example in result.demonstrations)
    literal_parts = _template(result).parts
    names = _identifiers(result)
    twice = "".join(
        f"{{{names[p]}}}" if i % 2 else escape(escape(p)) for i, p in enumerate(literal_parts)
    )
    return _json(
        {
            "prefix": escape(_opening(result)).removesuffix("\n"),
            "examples": [
                {name: escape(value) for name, value in record.items()} for record in records
            ],
            "example_prompt": {
                "template": f"{twice}{_space(result)}{{answer}}",
                "input_variables": [*names.values(), "answer"],
            },
            "example_separator": "\n",
            "suffix": _query(result),
            "input_variables": list(names.values()),
        }
    )


def dspy(result: Result) -> str:
    """The saved state of a `dspy.Predict` whose signature is the template's fields -> answer."""
    names = [*_identifiers(result).values(), "answer"]
    labels = ", ".join(result.task.labels)
    instructions = result.task.instruction or (
        f"Answer with one of: {labels}." if labels else "Answer as in the examples."
    )
    fields = [
        {"prefix": f"{name.replace('_', ' ').title()}:", "description": f"${{{name}}}"}
        for name in names
    ]
    return _json(
        {
            "traces": [],
            "train": [],
            "demos": [_record(result, example) for example in result.demonstrations],
            "signature": {"instructions": instructions, "fields": fields},
            "lm": None,
            "metadata": {"dependency_versions": {}},
        }
    )


def lm_eval(result: Result) -> str:
    """A task that reads `test.jsonl`, whose records have the template's fields and `answer`."""
    names, parts = _identifiers(result), _template(result).parts

    def literal(text: str) -> str:
        """Inside a Jinja string, nothing is template syntax."""
        return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""

    labels = list(result.task.labels)
    samples: list[dict[str, Any]] = [_record(result, example) for example in result.demonstrations]
    task: dict[str, Any] = {
        "task": "ameicl_prompt",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "test.jsonl"}},
        "test_split": "test",
        "description": literal(_opening(result)),
        "doc_to_text": "".join(
            f"{{{{ {names[p]} }}}}" if i % 2 else literal(p) for i, p in enumerate(parts)
        ),
        "doc_to_target": "answer",
        "target_delimiter": _space(result),
        "fewshot_delimiter": "\n",
        "num_fewshot": len(samples),
        "fewshot_config": {"sampler": "first_n", "samples": samples},
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [r"^\s+"]}],
    }
    if labels:
        del task["generation_kwargs"]
        # An index, because lm-eval would read a label such as "1" as one.
        index = f"{{{{ {json.dumps(labels, ensure_ascii=False)}.index(answer | string) }}}}"
        task |= {
            "output_type": "multiple_choice",
            "doc_to_choice": labels,
            "doc_to_target": index,
            "metric_list": [{"metric": "acc"}],
        }
    return str(yaml.safe_dump(task, sort_keys=False, allow_unicode=True))


FORMATS: dict[str, Callable[[Result], str]] = {
    "text": text,
    "messages": messages,
    "langchain": langchain,
    "dspy": dspy,
    "lm-eval": lm_eval,
}


def export(result: Result, format: str) -> str:
    """The chosen prompt as the content of a file for another tool."""
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[format](result)
