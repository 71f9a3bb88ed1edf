"""Keeps OmegaConf's ${...} references within their limits. It has none of its own."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import Container, OmegaConf
from omegaconf.grammar_visitor import GrammarVisitor

from dlio_benchmark.config import limits
from dlio_benchmark.errors import InputError


def check_syntax_size(texts: list[str], size: limits.Limit, source: str) -> None:
    """Before Hydra or OmegaConf parses them. Their parsers are slow, and far slower on nested brackets."""
    size.check(sum(map(len, texts)), source)
    for text in texts:
        steps = (1 if bracket in "[{(" else -1 for bracket in re.findall(r"[][{}()]", text))
        levels = itertools.accumulate(steps, lambda level, step: max(0, level + step), initial=0)
        limits.OVERRIDE_LEVELS.check(max(levels), source)


def texts_with_references(node: object) -> list[str]:
    if isinstance(node, dict | list):
        children = node.values() if isinstance(node, dict) else node
        return [text for child in children for text in texts_with_references(child)]
    return [node] if isinstance(node, str) and "${" in node else []


@contextmanager
def limited_references(source: str) -> Iterator[None]:
    """Count each reference as it is resolved, since no reading of the text can tell what nested ones will come to."""
    resolve, count, text_bytes = GrammarVisitor.visitInterpolation, 0, 0
    refusals: list[InputError] = []

    def resolve_counted(visitor: GrammarVisitor, reference: Any) -> Any:
        nonlocal count, text_bytes
        try:
            count += 1
            if reference.start.start == reference.start.getInputStream().strdata.find("${"):
                text_bytes += reference.start.getInputStream().size  # it is parsed anew each time
            limits.REFERENCES.check(count, source)
            value = resolve(visitor, reference)
            if isinstance(value, Container):
                text_bytes += limits.check_settings_size(OmegaConf.to_container(value), source)
            else:
                text_bytes += len(str(value))
            limits.REFERENCE_TEXT.check(text_bytes, source)
        except InputError as refusal:
            refusals.append(refusal)
            raise
        return value

    # It reads YAML past our reader, and so past its limits.
    OmegaConf.clear_resolver("oc.create")
    GrammarVisitor.visitInterpolation = resolve_counted  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        GrammarVisitor.visitInterpolation = resolve  # type: ignore[method-assign]
        if refusals:  # OmegaConf wraps what is raised within it, or takes a default instead
            raise refusals[0]
