"""Scores as text, with a column for each model."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

_Scores = Mapping[str, Any]

_LOSS_ROWS = {
    "loss": "{loss:.4f}",
    "perplexity": "{perplexity:,.2f}",
    "bits per byte": "{bits_per_byte:.4f}",
    "tokens scored": "{tokens:,}",
}
_REPLY_ROWS = {
    "end cleanly": "{end_rate:6.1%} ({end_interval[0]:.1%} to {end_interval[1]:.1%})",
    "loop": "{loop_rate:6.1%} ({loop_interval[0]:.1%} to {loop_interval[1]:.1%})",
    "run to the limit": "{cut_rate:6.1%}",
    "mean tokens": "{mean_reply_tokens:5.1f}",
}
_ANSWER_ROWS = {"answer": "right answers", "call": "the record's tool calls", "format": "well formed"}
_ACCURACY = "{accuracy:6.1%} ({interval[0]:.1%} to {interval[1]:.1%})"


def format_scores(results: Sequence[_Scores]) -> str:
    names = [result["weight"] for result in results]
    tables = []
    if "loss" in results[0]:
        rows = [[label, *(text.format(**result) for result in results)] for label, text in _LOSS_ROWS.items()]
        tables.append(_aligned([["Data", *names], *rows]))
    if "accuracy" in results[0]:
        tables.append(_exam_table(results))
    if "format_accuracy" in results[0]:
        tables.append(_aligned([["Answers", "Records", *names], *_answer_rows(results)]))
    if chatty := [result for result in results if "replies" in result]:
        rows = [[label, *(text.format(**result) for result in chatty)] for label, text in _REPLY_ROWS.items()]
        tables.append(_aligned([[f"{chatty[0]['replies']} replies", *(r["weight"] for r in chatty)], *rows]))
    if len(tables) > ("loss" in results[0]):
        tables.append("In brackets: 95% confidence intervals.")
    return "\n\n".join(tables)


def _answer_rows(results: Sequence[_Scores]) -> list[list[str]]:
    return [
        [label, f"{results[0][f'{name}_records']:,}"]
        + [_ACCURACY.format(accuracy=r[f"{name}_accuracy"], interval=r[f"{name}_interval"]) for r in results]
        for name, label in _ANSWER_ROWS.items()
        if f"{name}_records" in results[0]
    ]


def _exam_table(results: Sequence[_Scores]) -> str:
    def row(label: str, scores: Sequence[_Scores], text: str = _ACCURACY) -> list[str]:
        about = [f"{scores[0]['questions']:,}", f"{scores[0]['chance']:.1%}"]
        return [label, *about, *(text.format(**score) for score in scores)]

    rows = [["Subject", "Questions", "Chance", *(result["weight"] for result in results)]]
    rows += [row(name, [result["subjects"][name] for result in results]) for name in results[0]["subjects"]]
    rows += [row("all", results), row("all, per character", results, "{accuracy_norm:6.1%}")]
    verdicts = [
        f"\n{result['weight']} does no better than chance, as far as these questions can show."
        for result in results
        if result["interval"][0] <= result["chance"]
    ]
    return _aligned(rows) + "".join(verdicts)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    padded = ([cell + " " * (w - _width(cell)) for cell, w in zip(row, widths, strict=True)] for row in rows)
    return "\n".join("   ".join(row).rstrip() for row in padded)
