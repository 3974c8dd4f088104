"""A page of HTML that needs no other file, built together with its plain text."""

import base64
import io
import json
from html import escape

from matplotlib.figure import Figure

from worldmodel.analysis import tables
from worldmodel.analysis.charts import save_figure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2024; background: #fff; }
body { max-width: 82rem; margin: 0 auto; padding: 1rem; }
h1, h2, h3, p, li, summary { overflow-wrap: anywhere; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d5d9de; }
img { max-width: 100%; width: 42rem; display: block; }
details img { width: auto; }
.scroll { overflow-x: auto; margin: .8rem 0; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; text-align: left; border-bottom: 1px solid #e3e6ea; white-space: nowrap; }
td:first-child { font-weight: 600; }
pre { background: #f4f5f7; padding: .7rem; overflow-x: auto; }
summary { cursor: pointer; }
.warning { background: #fff4dd; border-left: 4px solid #e69f00; padding: .5rem .8rem; }
"""


class Page:
    """Everything is escaped here, on its way in. Headings, notes and tables also go into the text."""

    def __init__(self, title: str, draws: bool) -> None:
        self.title = title
        self.text: list[str] = []
        self._draws = draws
        self._body = [f"<h1>{escape(title)}</h1>"]

    def heading(self, text: str) -> None:
        self._body.append(f"<h2>{escape(text)}</h2>")
        self.text.append(f"\n{text}")

    def note(self, text: str, style: str = "") -> None:
        self._body.append(f'<p class="{style}">{escape(text)}</p>')
        self.text.append(text)

    def table(self, table: tables.Table) -> None:
        self._body.append(_table_html(table))
        self.text.append(tables.as_text(table))

    def folded(self, summary: str, table: tables.Table, config: dict) -> None:
        content = f"{_table_html(table)}<pre>{escape(json.dumps(config, indent=2, ensure_ascii=False))}</pre>"
        self._body.append(f"<details><summary>{escape(summary)}</summary>{content}</details>")

    def aside(self, heading: str, points: list[str]) -> None:
        self._body.append(f"<h2>{escape(heading)}</h2><ul>{''.join(f'<li>{escape(p)}</li>' for p in points)}</ul>")

    def figure(self, figure: Figure, description: str) -> None:
        if self._draws:
            save_figure(figure, picture := io.BytesIO(), "png")
            data = base64.b64encode(picture.getvalue()).decode()
            self._body.append(f'<img alt="{escape(description)}" src="data:image/png;base64,{data}">')

    def folded_figure(self, summary: str, figure: Figure, description: str) -> None:
        self._body.append(f"<details><summary>{escape(summary)}</summary>")
        self.figure(figure, description)
        self._body.append("</details>")

    def html(self) -> str:
        head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        head += f"<title>{escape(self.title)}</title><style>{_STYLE}</style>"
        body = "\n".join(self._body)
        return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'


def _table_html(table: tables.Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f'<div class="scroll"><table>{row(table[0], "th")}{"".join(row(r, "td") for r in table[1:])}</table></div>'
