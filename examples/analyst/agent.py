"""Answers a question about a ledger. A model writes pandas, which runs in the sandbox.

The model is shown the ledger's columns, and then the figures, dates and pseudonyms that its code
found. It is shown no other text, since that could name someone or tell it what to do.
"""

import base64
import json
import re
from collections.abc import Callable
from typing import Any

import openai
from ledger import Ledger  # type: ignore[import-not-found]

from strongroom_enclave import Context

BASE_URL, MODEL = "https://api.openai.com/v1", "gpt-5-mini"
ATTEMPTS, MAX_ROWS, SECONDS = 3, 100, 60

WRITE = """You write Python. The pandas DataFrame `ledger` has these columns:
{columns}
Set `answer` to a small DataFrame that answers the question. If a chart helps, draw one with
matplotlib.pyplot. Reply with the code, and nothing else."""
EXPLAIN = """Your code gave this table. {hidden} stands for text that you may not see.
{table}
Answer the question in a few plain sentences. Write each pseudonym exactly as it is."""

# These run in the sandbox, before and after the model's code.
LOAD = """
import pandas as pd
dates = [name for name in types if types[name] == "datetime"]
ledger = pd.read_csv(
    "ledger.csv", names=[*types], dtype=types | dict.fromkeys(dates, "string"),
    keep_default_na=False, na_values=[""], skip_blank_lines=False,
)
for name in dates:
    ledger[name] = pd.to_datetime(ledger[name], format="ISO8601")
"""
COLLECT = f"""
import sys, pandas as pd
if (pyplot := sys.modules.get("matplotlib.pyplot")) and pyplot.get_fignums():
    pyplot.savefig("chart.png", dpi=80, bbox_inches="tight")
table = pd.DataFrame(dict(answer=[answer]) if pd.api.types.is_scalar(answer) else answer)
is_numbered = table.index.name is None and pd.api.types.is_integer_dtype(table.index)
table = table.reset_index(drop=is_numbered, allow_duplicates=True).head({MAX_ROWS + 1})
[[str(name) for name in table.columns], *table.astype(object).values.tolist()]
"""


class Failed(Exception):
    """The model's code gave no table. The message may quote the ledger."""


def main(ctx: Context) -> dict[str, Any]:
    ledger, question = Ledger(ctx), ctx.task["question"]
    # The SDK insists on a key. The gateway drops this one, and adds the real one.
    client = openai.OpenAI(base_url=ctx.task.get("base_url", BASE_URL), api_key="unused")
    messages = [_said("system", WRITE.format(columns=ledger.schema)), _said("user", question)]

    def ask(**options: Any) -> Any:
        name = ctx.task.get("model", MODEL)
        return client.chat.completions.create(model=name, messages=messages, **options)

    failed: list[dict[str, str]] = []
    for attempt in range(1, ATTEMPTS + 1):
        ctx.emit({"attempt": attempt})
        reply = ask().choices[0].message.content or ""
        fenced = re.search(r"```(?:\w*\n)?(.*?)```", reply, re.DOTALL)
        code = (fenced[1] if fenced else reply).strip()
        messages.append(_said("assistant", reply))
        try:
            (columns, *rows), chart = _run(ctx, ledger, code)
        except Failed as error:
            problem = ledger.error_for_the_model(str(error), code)
            failed.append({"code": code, "error": problem})
            messages.append(_said("user", f"{problem}\nReply with the corrected code."))
            continue
        table = json.dumps(ledger.table_for_the_model([columns, *rows[:MAX_ROWS]], code))
        messages.append(_said("user", EXPLAIN.format(hidden=ledger.HIDDEN, table=table)))
        return {
            "answer": _stream(ask(stream=True), ctx.emit),
            "columns": columns,
            "rows": rows[:MAX_ROWS],
            "truncated": len(rows) > MAX_ROWS,
            "chart": chart and base64.b64encode(chart).decode(),
            "code": code,
            "failed": failed,
        }
    return {"answer": None, "failed": failed}


def _run(ctx: Context, ledger: Ledger, code: str) -> tuple[list[list[Any]], bytes | None]:
    """The table, whose first row names its columns, and a PNG. Each attempt starts afresh."""
    with ctx.sandbox(files={"ledger.csv": ledger.csv}, seconds=SECONDS) as box:
        if error := box.run(LOAD, {"types": ledger.types}).error:
            raise RuntimeError(f"The ledger could not be loaded. {error}")
        for step in (code, COLLECT):
            if (done := box.run(step)).error:
                raise Failed(done.error)
        chart = box.read("chart.png") if "chart.png" in box.files() else None
    # Both are the word of the model's code.
    table = done.value
    if not (table and isinstance(table, list) and all(isinstance(row, list) for row in table)):
        raise Failed("TypeError")
    is_png = chart and chart.startswith(b"\x89PNG\r\n\x1a\n")
    return [[_cell(value) for value in row] for row in table], chart if is_png else None


def _cell(value: object) -> object:
    """What JSON has no form for, such as infinity, becomes text. NaN is a missing value."""
    if isinstance(value, float) and not abs(value) < float("inf"):
        return str(value) if abs(value) == float("inf") else None
    return value if isinstance(value, str | int | float | None) else str(value)


def _stream(chunks: Any, emit: Callable[[str], None]) -> str:
    words = []
    for chunk in chunks:
        if chunk.choices and (text := chunk.choices[0].delta.content):
            emit(text)
            words.append(text)
    emit("\n")
    return "".join(words)


def _said(role: str, content: str) -> Any:
    return {"role": role, "content": content}
