"""`dlmengine bench`."""

import json
from typing import Annotated, Any

from typer import Option

from dlmengine.cli import options
from dlmengine.cli.output import print_table, say

LEGEND = {
    "unsteered": "dlmengine with no steering",
    "fused": "dlmengine with its op",
    "dictionary": "dlmengine with the paper's hook, which runs a whole SAE",
    "columns": "dlmengine with a hook on the selected features",
    "vector": "dlmengine with a hook that adds one vector, with no clamp",
    "published": "a rewrite of the authors' sampler, unsteered; published-HOOK adds that hook",
    "transformers": "our sampler on transformers' forward pass, unsteered",
    "transformers-hook": "that with the best plain hook for the pack",
    "transformers-attach": "that with Steering.attach",
}
METHODS = f"Time only this method; repeat for more. {', '.join(LEGEND)}, or published-HOOK."
MODES = "Time only this decoding mode; repeat for more. prefix, dual, threshold or fast."
MODE_HEADER = ("mode, steered", "tok/s", "× the default's speed", "passes", "× an unsteered pass")
HEADER = ("method", "s", "× unsteered", "× fused", "tok/s", "passes", "peak MB", "held MB")


@options.with_loading_flags
def bench(
    loading: dict[str, Any],
    pack: options.PackSource = None,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Use the model's real shape, with no download.")
    ] = False,
    depth: Annotated[int | None, Option(help="Cut random weights to this many blocks.")] = None,
    method: Annotated[list[str] | None, Option(help=METHODS)] = None,
    mode: Annotated[list[str] | None, Option(help=MODES)] = None,
    length: Annotated[int | None, Option(help="Tokens to generate. Default: the recipe's.")] = None,
    steps: Annotated[int | None, Option(help="Denoising steps. Default: the recipe's.")] = None,
    batch_size: Annotated[int, Option(help="Rows generated at once.")] = 1,
    rounds: Annotated[
        int | None, Option(help="Timed runs of each method. Default: 3 to 20, as time allows.")
    ] = None,
    graphs: options.Graphs = False,
    as_json: Annotated[bool, Option("--json", help="Print the whole report as JSON.")] = False,
) -> None:
    """Time steered generation against unsteered generation and hooks, and in each decoding mode."""
    from dlmengine.bench import run

    report = run.bench(
        method or (),
        length,
        steps,
        batch_size,
        rounds,
        mode or (),
        pack=pack,
        random_weights=random_weights,
        depth=depth,
        graphs=graphs,
        **dict.fromkeys(options.LOADING) | loading,
    )
    if as_json:
        print(json.dumps(report))
        return
    _print_setting(report)
    for part, header, row in (("methods", HEADER, _row), ("modes", MODE_HEADER, _mode_row)):
        if report[part]:
            print_table(header, [row(*named) for named in report[part].items()])
            say()
    _print_notes(report)
    say()
    say(report["verdict"])


def _print_setting(report: dict[str, Any]) -> None:
    machine, model, given, steering = (
        report[part] for part in ("machine", "model", "arguments", "steering")
    )
    rounded = (
        f", {given['weights']} weights for all but transformers" if given.get("weights") else ""
    )
    say(f"Model:    {model['label']}, {model['dtype']}{rounded}")
    say(f"Machine:  {machine['name']}, {machine['kernel']}, threads: {machine['threads']}")
    say(
        f"Work:     {given['length']} tokens in {given['steps']} steps, "
        f"batch size {given['batch_size']}, rounds: {given['rounds']}"
    )
    kind = "random features" if steering["random_features"] else ", ".join(steering["steer"])
    say(
        f"Steering: {kind} at layers {', '.join(steering['selected'])}; up to "
        f"{max(steering['selected'].values())} of {steering['dictionary']:,} features, "
        f"{steering['density']:.0%} active"
    )
    say()


def _row(name: str, figures: dict[str, Any]) -> list[str]:
    return [
        name,
        f"{figures['median_seconds']:.3f}",
        _ratio(figures["against_unsteered"]),
        _ratio(figures["against_fused"]),
        f"{figures['tokens_per_second']:,.1f}",
        f"{figures['forward_passes']:g}",
        f"{figures['peak_bytes'] / 1e6:,.1f}",
        f"{figures['steering_bytes'] / 1e6:,.1f}",
    ]


def _mode_row(name: str, figures: dict[str, Any]) -> list[str]:
    return [
        name,
        f"{figures['tokens_per_second']:,.1f}",
        "" if name == "default" else _ratio(figures["speed_up"]),
        f"{figures['forward_passes']:g}",
        _ratio(figures["steered_pass"]),
    ]


def _ratio(ratio: dict[str, float] | None) -> str:
    if ratio is None:
        return ""
    interval = " ({low:.2f}–{high:.2f})" if ratio["confidence"] else ""  # one round has none
    return ("{median:.3f}" + interval).format(**ratio)


def _print_notes(report: dict[str, Any]) -> None:
    if op := report["op"]:
        say(
            f"Timed directly, the op takes {op['share']:.2%} of an eager step: "
            f"{op['op_seconds'] * 1e3:.3f} of {op['step_seconds'] * 1e3:.1f} ms."
        )
    methods = report["methods"]
    ratios = [m[key] for m in methods.values() for key in ("against_unsteered", "against_fused")]
    ratios += [mode["steered_pass"] for mode in report["modes"].values()]
    if (ratio := next(filter(None, ratios), None)) and ratio["confidence"]:
        say(f"Times are medians, and ratios have {ratio['confidence']:.0%} intervals.")
    if methods:
        say("Memory leaves out the model: peak is a run's own, and held is the steering weights.")
        say("× unsteered is against the unsteered run of the same code, and s is seconds.")
    for name in filter(methods.__contains__, LEGEND):
        say(f"  {name}: {LEGEND[name]}")
    if report["arguments"]["graphs"]:
        say("Only unsteered and fused replay as graphs. The other methods run eagerly.")
