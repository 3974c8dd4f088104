"""Logs kept as tables: CSV, workbooks, MATLAB's files, Parquet and DataFrames. This file itself needs no pandas."""

from collections.abc import Sequence


def columns_called(name: str, labels: Sequence[object]) -> list[int]:
    """The places of the labels that are exactly this name; or for want of any, this name in any letter case."""
    exact = [place for place, label in enumerate(labels) if str(label) == name]
    return exact or [place for place, label in enumerate(labels) if str(label).strip().casefold() == name.casefold()]
