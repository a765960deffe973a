"""The chosen prompt in the formats of other tools."""

import json
import keyword
import re
from collections.abc import Callable, Collection
from typing import Any

import yaml

from ameicl.data.task import Example
from ameicl.data.template import escape
from ameicl.errors import InputError
from ameicl.run.result import Run
from ameicl.scoring.generation import most_tokens

# Names that a DSPy signature cannot have, or that `Predict` takes for its own arguments.
_DSPY_RESERVED = (*keyword.kwlist, "config", "demos", "fields", "instructions", "lm", "signature")
_JSON_TOKENS = 32  # around a label, with the white space that a server may allow


def field_names(result: Run, reserved: Collection[str] = ()) -> dict[str, str]:
    """Template fields as names that other tools accept, none of them `answer` or `reserved`."""
    names: dict[str, str] = {}
    for field in result.program.layout.template.fields:
        name = re.sub(r"\W+", "_", field, flags=re.ASCII).strip("_")
        name = name if name[:1].isalpha() else f"field_{name}"
        while name == "answer" or name in reserved or name in names.values():
            name += "_in"
        names[field] = name
    return names


def _record(result: Run, example: Example, reserved: Collection[str] = ()) -> dict[str, str]:
    names = field_names(result, reserved)
    fields = {name: example.fields[field] for field, name in names.items()}
    return fields | {"answer": result.program.layout.word(str(example.label))}


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def text(result: Run) -> str:
    """The whole prompt as a Python format string, with the template's fields to fill in."""
    return escape(result.prompt) + _query(result) + escape(result.record.query_ending)


def _query(result: Run) -> str:
    names, parts = field_names(result), result.program.layout.template.parts
    return "".join(f"{{{names[part]}}}" if i % 2 else escape(part) for i, part in enumerate(parts))


def messages(result: Run) -> str:
    return _json(result.messages)


def openai(result: Run) -> str:
    """A body for /v1/chat/completions, whose last message is a Python format string."""
    layout, turns = result.program.layout, result.messages
    opening = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else ""
    body: dict[str, Any] = {
        "model": result.record.model.name,
        "messages": [*turns, {"role": "user", "content": escape(opening) + _query(result)}],
        "temperature": 0,
        "max_tokens": most_tokens(result.program),
    }
    if layout.answers:
        # A JSON schema is the one constraint that OpenAI, vLLM, llama.cpp and Ollama all take,
        # and OpenAI takes it only as an object.
        schema = {
            "type": "object",
            "properties": {"label": {"type": "string", "enum": list(layout.label_of)}},
            "required": ["label"],
            "additionalProperties": False,
        }
        longest = max(len(json.dumps(word)) for word in layout.label_of)  # a token for each byte
        body["max_tokens"] = longest + _JSON_TOKENS
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "label", "strict": True, "schema": schema},
        }
    elif not layout.chat:
        body["stop"] = ["\n"]
    return _json(body)


def langchain(result: Run) -> str:
    """Arguments of `FewShotPromptTemplate`, which formats the joined text a second time."""
    records = (_record(result, example) for example in result.demonstrations)
    literal_parts = result.program.layout.template.parts
    names = field_names(result)
    twice = "".join(
        f"{{{names[p]}}}" if i % 2 else escape(escape(p)) for i, p in enumerate(literal_parts)
    )
    return _json(
        {
            "prefix": escape(result.program.layout.opening).removesuffix("\n"),
            "examples": [
                {name: escape(value) for name, value in record.items()} for record in records
            ],
            "example_prompt": {
                "template": f"{twice}{result.program.layout.space}{{answer}}",
                "input_variables": [*names.values(), "answer"],
            },
            "example_separator": "\n",
            "suffix": _query(result),
            "input_variables": list(names.values()),
        }
    )


def dspy(result: Run) -> str:
    """The saved state of a `dspy.Predict`, with the signature to load it into.

    DSPy loads a state into any signature, and then skips whatever does not match. So each demo
    also holds its whole input as `text`, and `text -> answer` loses nothing either.
    """
    first, *others = result.program.layout.template.fields
    reserved = (*_DSPY_RESERVED, "text") if others else _DSPY_RESERVED
    labels = ", ".join(result.program.layout.label_of)
    instructions = result.task.instruction or (
        f"Answer with one of: {labels}." if labels else "Answer as in the examples."
    )
    demos = [
        _record(result, example, reserved)
        | {"text": result.program.layout.body(example) if others else example.fields[first]}
        for example in result.demonstrations
    ]
    return _json(
        {
            "traces": [],
            "train": [],
            "demos": demos,
            "signature": {
                "string": f"{', '.join(field_names(result, reserved).values())} -> answer",
                "instructions": instructions,
                "fields": [],  # DSPy matches these by position; without them it keeps its defaults
            },
            "lm": None,
            "metadata": {"dependency_versions": {}},
        }
    )


def lm_eval(result: Run) -> str:
    """A task that reads `test.jsonl`, whose records have the template's fields and `answer`."""
    names, parts = field_names(result), result.program.layout.template.parts
    metric = result.record.settings.as_json()["metric"] or "loglik"
    if not result.task.labels and metric not in ("loglik", "exact", "bleu", "rouge"):
        raise InputError(
            f"lm-eval cannot call this run's metric, {metric}; "
            "export another format, or value again with loglik, exact, bleu or rouge"
        )

    def literal(text: str) -> str:
        """Inside a Jinja string, nothing is template syntax."""
        return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""

    samples = [_record(result, example) for example in result.demonstrations]
    task: dict[str, Any] = {
        "task": "ameicl_prompt",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "test.jsonl"}},
        "test_split": "test",
        "description": literal(result.program.layout.opening),
        "doc_to_text": "".join(
            f"{{{{ {names[p]} }}}}" if i % 2 else literal(p) for i, p in enumerate(parts)
        ),
        "doc_to_target": "answer",
        "target_delimiter": result.program.layout.space,
        "fewshot_delimiter": "\n",
        "num_fewshot": len(samples),
        "fewshot_config": {"sampler": "first_n", "samples": samples},
    }
    # lm-eval takes a text of digits for an index, and puts no delimiter before an answer that it
    # scores alone. A space at the end of the text mends both, and is scored with the answer.
    may_be_digits = all(map(str.isdigit, "".join(parts[::2])))
    if may_be_digits if result.task.labels else metric == "loglik":
        task["doc_to_text"] += literal(result.program.layout.space)
        task["target_delimiter"] = ""
    task |= _lm_eval_classes(result) if result.task.labels else _lm_eval_free_text(result, metric)
    content = str(yaml.safe_dump(task, sort_keys=False, allow_unicode=True))
    if not result.task.labels:
        for key, hook in (("custom_dataset", "dataset"), ("process_results", metric)):
            content += f"{key}: !function ameicl.integrations.lm_eval_hooks.{hook}\n"
    return content


def _lm_eval_classes(result: Run) -> dict[str, Any]:
    words = list(result.program.layout.label_of)
    labels = json.dumps(words, ensure_ascii=False)
    # The test file may hold the user's labels, and the demonstrations hold the words.
    known = json.dumps([*words, *result.program.layout.task.labels], ensure_ascii=False)
    choices: str | list[str] = words
    if result.task.multiple_choice:  # a letter that a row has no option for can never win
        offered = f'"\\n" ~ x ~ ". " in "\\n" ~ {field_names(result)["options"]}'
        choices = f'[{{% for x in {labels} if {offered} %}}"{{{{ x }}}}", {{% endfor %}}]'
    return {
        "output_type": "multiple_choice",
        "doc_to_choice": choices,
        # An index, because lm-eval would read a label such as "1" as one.
        "doc_to_target": f"{{{{ {known}.index(answer | string) % {len(words)} }}}}",
        "metric_list": [{"metric": "acc"}],
    }


def _lm_eval_free_text(result: Run, metric: str) -> dict[str, Any]:
    metrics = [{"metric": metric, "aggregation": "mean", "higher_is_better": True}]
    if metric == "loglik":
        return {"output_type": "loglikelihood", "metric_list": metrics}
    most = result.program.answer_tokens
    return {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "do_sample": False, "max_gen_toks": most},
        "metric_list": metrics,
    }


FORMATS: dict[str, Callable[[Run], str]] = {
    "text": text,
    "messages": messages,
    "openai": openai,
    "langchain": langchain,
    "dspy": dspy,
    "lm-eval": lm_eval,
}


def export(result: Run, format: str) -> str:
    """The chosen prompt as the content of a file for another tool."""
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[format](result)
