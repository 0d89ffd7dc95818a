"""Watch the sports features come on as a text is written. The heat map goes to trace.html."""

from pathlib import Path

from dlmengine import Engine

trace = Engine.load().trace("I think this is", steer="sports", seed=0, length=12)
print(trace.sample.text)
for number, total in enumerate(trace.activations("sports").sum(1)):
    print(f"pass {number:2}: {total:6.1f}")
Path("trace.html").write_text(f'<meta charset="utf-8">{trace.html("sports")}', encoding="utf-8")
