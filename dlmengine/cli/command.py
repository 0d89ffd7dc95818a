"""What every command does with its options: it refuses some twice, and lists them in groups."""

import re
from typing import Any

from typer.core import TyperCommand

from dlmengine.cli.options import LOADING
from dlmengine.errors import InputError
from dlmengine.sampling import Sampling

GROUPS = {
    "Steering": {"pack", "packs", "steer", "schedule"},
    "Checking": {"verify", "tries", "judge", "unique"},
    "Input and output": {"source", "encoding", "output", "out", "overwrite", "as_json", "watch"},
    "Model": {*LOADING, "graphs"},
    "Sampling (the defaults are the model's)": {*Sampling.model_fields, "fast", "schema"},
}
TYPES = {"str": "TEXT", "int": "N", "float": "X"}
LEAST_TO_GROUP = 16  # options
EXAMPLES = {
    "generate": [
        '"I think this is" --steer sports --steer formal=2',
        "--input prompts.txt --output rows.jsonl --steer positive -n 4 --verify 0.9",
    ],
    "learn": ["cooking --examples cooking.txt --out cooking.safetensors"],
    "rewrite": ['"The tablet is clunky." --steer positive'],
    "bench": ["--model causal --pack pirate.safetensors"],
}
# Other options take their last value, but a user who repeats one of these means both.
ONCE = {"--input", "--corpus", "--examples", "--against", "--config", "--pack", "--judge"}
ONCE |= {"--methods", "--combinations", "--strengths", "--measure", "--layers", "--instruction"}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if option.opts[0] in ONCE and not option.multiple and given.count(option) > 1:
                raise InputError(f"{option.opts[0]} is given twice, and {self.name} takes one.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {
            t: [] for t in ("Arguments", "Options", *GROUPS)
        }
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                groups = (title for title, names in GROUPS.items() if parameter.name in names)
                title = next(groups, "Options") if len(self.params) >= LEAST_TO_GROUP else "Options"
                title = "Arguments" if parameter.param_type_name == "argument" else title
                # typer shows Python's types.
                flag = re.sub(
                    r"<(?:list\[)?(\w+)\]?>", lambda m: TYPES.get(m[1], m[1].upper()), record[0]
                )
                sections[title].append((flag, record[1]))
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
        if examples := EXAMPLES.get(self.name or ""):
            formatter.write("\nExamples:\n")
            formatter.write("".join(f"  dlmengine {self.name} {each}\n" for each in examples))
