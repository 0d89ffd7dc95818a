"""The report as one HTML file, and any of its figures as an image."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.figure import Figure

import dlmengine
from dlmengine.analysis.report.contents import SECTIONS, Entry
from dlmengine.analysis.report.drawing import STYLE, visible
from dlmengine.analysis.report.results import Missing, Results
from dlmengine.errors import InputError, unknown
from dlmengine.fit.run import Run
from dlmengine.io.files import PathLike, replacing
from dlmengine.io.progress import progress

FILE_NAME = "report.html"
IMAGE_FORMATS = ("png", "svg", "pdf")
ENTRIES = {entry.draw.__name__: entry for entries in SECTIONS.values() for entry in entries}

TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Steering {{ model }}</title>
<link rel="icon" href="data:,">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #22272e; background: white;
  max-width: 1060px; margin: 0 auto; padding: 2rem 1.25rem 4rem; overflow-wrap: break-word; }
h1 { font-size: 1.8rem; margin: 0; }
h2 { font-size: 1.35rem; margin: 3rem 0 0; padding-bottom: .3rem; border-bottom: 2px solid; }
h3 { font-size: 1.05rem; margin: 2rem 0 .2rem; }
p { margin: .2rem 0 .7rem; color: #4d555e; }
nav { display: flex; flex-wrap: wrap; gap: .3rem 1.2rem; font-size: .88rem; }
a, summary { color: #1c6fc4; text-decoration: none; cursor: pointer; }
img { display: block; max-width: 100%; }
details { margin: .4rem 0; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-size: .88rem; margin: .3rem 0 .8rem; }
th, td { text-align: left; vertical-align: top; padding: .3rem 1.4rem .3rem 0; }
th { border-bottom: 1px solid #8b939c; }
td { border-bottom: 1px solid #eceef1; unicode-bidi: plaintext; white-space: pre-wrap;
  font-variant-numeric: tabular-nums; }
#sensitivity td:first-child { white-space: nowrap; }
#texts table { table-layout: fixed; width: 100%; }
#texts th:first-child { width: 10rem; }
code { font: .85rem ui-monospace, monospace; background: #f1f3f5; padding: .1rem .35rem;
  border-radius: 3px; color: #22272e; unicode-bidi: isolate; }
td code { display: inline-block; margin: 0 .3rem .1rem 0; }
.note { font-size: .85rem; margin: .2rem 0; }
.missing h3 { color: #68707a; margin-top: 1.2rem; }
.missing p { border-left: 3px solid #d0d5db; padding-left: .7rem; }
</style>
<header>
<h1>Steering {{ model }}</h1>
<p>Poles:
{% for poles in attributes %}{{ poles | join(" against ") }}{{ "." if loop.last else "; " }}\
{% endfor %} Drawn by dlmengine {{ version }}.</p>
<nav>{% for title in sections %}<a href="#part{{ loop.index }}">{{ title }}</a>{% endfor %}</nav>
</header>
{% for title, items in sections.items() %}
<h2 id="part{{ loop.index }}">{{ title }}</h2>
{% for item in items %}
<section id="{{ item.name }}"{% if item.missing %} class="missing"{% endif %}>
<h3>{{ item.title }}</h3>
{% if item.missing %}
<p>{{ item.missing.reason }}
{% if item.missing.command %}<code>{{ item.missing.command }}</code>{% endif %}</p>
{% else %}
<p>{{ item.reading }}</p>
{% if item.image %}<img alt="{{ item.title }}" src="data:image/svg+xml;base64,{{ item.image }}">
{% endif %}
{% for table in item.tables %}
{% if table.fold %}
<details{% if loop.first and not item.image %} open{% endif %}><summary>{{ table.fold }}</summary>
{% endif %}
<div class="table"><table>
<tr>{% for cell in table.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in table.rows %}
<tr>{% for cell in row %}<td>{% if cell is string %}{{ cell }}{% else %}\
{% for token in cell %}<code>{{ token }}</code>{% endfor %}{% endif %}</td>{% endfor %}</tr>
{% endfor %}
</table></div>
{% if table.fold %}</details>{% endif %}
{% endfor %}
{% for note in item.notes %}<p class="note">{{ note }}</p>{% endfor %}
{% endif %}
</section>
{% endfor %}
{% endfor %}
</html>
"""


def write_report(folder: PathLike) -> Path:
    """Write RUN/report.html with every figure that the run allows, and return its path."""
    found = Results(Run.open(folder))
    items = {}
    with _styled(), progress("Drawing", len(ENTRIES), "figures") as advance:
        for name, entry in ENTRIES.items():
            items[entry] = {"name": name, "title": entry.title, **_drawn(entry, found)}
            advance(1)
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, finalize=lambda value: visible(str(value))
    )
    page = environment.from_string(TEMPLATE).render(
        model=found.run.manifest.model.id,
        attributes=found.attributes.values(),
        version=dlmengine.__version__,
        sections={title: [items[e] for e in entries] for title, entries in SECTIONS.items()},
    )
    with replacing(path := found.run.folder / FILE_NAME) as draft:
        draft.write_text(page, "utf-8")
    return path


def save_figure(folder: PathLike, name: str, path: PathLike) -> None:
    """Write one of a run's figures as PNG, SVG or PDF. docs/fitting.md lists their names."""
    if name not in ENTRIES:
        raise unknown("figure", name, ENTRIES)
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in IMAGE_FORMATS:
        raise unknown("image format", kind, IMAGE_FORMATS)
    with _styled():
        figure = ENTRIES[name].draw(Results(Run.open(folder))).figure
        if figure is None:
            raise InputError(f"{name} is a table, not a figure.")
        with replacing(path) as draft:
            figure.savefig(draft, format=kind, dpi=150)


def _styled() -> Any:
    """The user's matplotlibrc is set aside meanwhile: with TeX on, labels would be code."""
    return matplotlib.style.context(["default", STYLE])


def _drawn(entry: Entry, found: Results) -> dict[str, Any]:
    try:
        figure, tables, notes = entry.draw(found)
    except Missing as missing:
        return {"missing": missing}
    image = None if figure is None else _encoded(figure)
    return {"reading": entry.reading, "image": image, "tables": tables, "notes": notes}


def _encoded(figure: Figure) -> str:
    """For an <img>, which keeps the SVG's ids and styles out of the page."""
    svg = io.BytesIO()
    with warnings.catch_warnings():
        # Only the layout uses matplotlib's font: the browser draws the text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()
