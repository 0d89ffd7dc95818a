"""`dlmengine info`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dlmengine.cli import options
from dlmengine.cli.output import print_table, say
from dlmengine.errors import InputError, LoadError

if TYPE_CHECKING:
    from dlmengine.steering import Pack
    from dlmengine.steering.records import Pole
    from dlmengine.steering.schedule import Schedule


def info(
    model: options.Model = None,
    packs: options.Packs = None,
    schedule: options.Schedule = None,
    recipe: options.RecipeName = None,
    mask_id: options.MaskId = None,
    block_size: Annotated[int | None, Option(help="SDAR's, if its files do not say.")] = None,
    base: Annotated[str | None, Option(help="An adapter's base model, if it has moved.")] = None,
) -> None:
    """Show the model, the pack's poles and the active kernel.

    It reads no weights. A --schedule is rated against each pole's measured sensitivity.
    """
    from dlmengine.loading.device import choose_device
    from dlmengine.steering import op
    from dlmengine.steering.schedule import resolve
    from dlmengine.steering.spelling import parse_schedule

    given = parse_schedule(schedule) if schedule else None
    chosen = options.load_packs(packs)
    if model is None and chosen is not None:
        say(f"Model: {chosen.model.id if chosen.model else f'any of width {chosen.width}'}")
    else:
        told = {"recipe": recipe, "mask_id": mask_id, "block_size": block_size, "base": base}
        chosen = _print_model(model, chosen, told)
    say(f"Kernel: {op.kernel_name(choose_device(None))}")

    poles = [pole for a in chosen.attributes.values() for pole in a.poles] if chosen else []
    if chosen is None:
        say("Pack: none. Make one with `dlmengine learn` or `fit`, and name it with --pack.")
    else:
        resolve(chosen, None, given or "uniform")  # refuses an unknown pole
        _print_pack(chosen)
        for pole in poles:
            _print_measurements(chosen, pole, given)
    if given is not None and not any(pole.sensitivity for pole in poles):
        raise InputError("Rating a --schedule needs a pack from `dlmengine fit --sensitivity`.")


def _print_model(model: str | None, pack: "Pack | None", told: dict[str, Any]) -> "Pack | None":
    """Return the pack that goes with the model."""
    from dlmengine.loading.backbone import dry_run
    from dlmengine.loading.opening import open_checkpoint
    from dlmengine.loading.recipe import load_recipe, locate, recipe_names
    from dlmengine.steering import Pack

    source = locate(model)
    known = {recipe.model: recipe.config for recipe in map(load_recipe, recipe_names())}
    config = known.get(str(source)) if set(told.values()) == {None} else None
    backbone, manifest = dry_run(config or open_checkpoint(source, **told)[0].config)
    spec, recipe = backbone.spec, load_recipe(backbone.spec.family).for_model(backbone)
    say(
        f"Model: {source} ({spec.family}): {manifest.parameters:,} parameters, "
        f"{spec.depth} layers of width {spec.width}, up to {spec.max_length:,} tokens"
    )
    defaults = recipe.sampling.model_dump(exclude_defaults=True)
    for label, values in (("Sampling", defaults), ("If tuned for chat", recipe.chat_sampling)):
        if values:
            say(f"{label}: {', '.join(f'{name} {value}' for name, value in values.items())}")

    chosen = pack or (Pack.load(recipe.shipped_pack) if recipe.shipped_pack else None)
    if chosen is None:
        return None
    if chosen.width != spec.width or max(chosen.layers) >= spec.depth:
        if pack is None:
            return None
        raise LoadError(f"{pack.name} was made for a model of another width or depth.")
    if chosen.model and chosen.model.id != str(source):
        say(f"The pack below applies only if these are the weights of {chosen.model.id}.")
    return chosen


def _print_pack(pack: "Pack") -> None:
    from dlmengine.steering.schedule import recommended

    vectors = sum(int((~layer.w_enc.any(1)).sum()) for layer in pack.layers.values())
    features = sum(len(layer.features) for layer in pack.layers.values()) - vectors
    counts = {"features": features, "vectors": vectors}
    held = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    gate = f", {pack.gate} gate" if features else ""
    say(f"Pack: {pack.name}: {held} at layers {list(pack.layers)}{gate}")
    say("\nRecommended strengths, by schedule:")
    print_table(
        ["attribute", "pole", "uniform", "adaptive", "optimal"],
        (
            [
                name,
                pole.name,
                f"{recommended(pole, 'uniform'):.3g}",
                f"{recommended(pole, 'adaptive'):.3g}" if pole.fractions else "-",
                f"{recommended(pole, 'optimal'):.3g}" if pole.sensitivity else "-",
            ]
            for name, attribute in pack.attributes.items()
            for pole in attribute.poles
        ),
    )
    judged = [f"  {name}: {a.judge}" for name, a in pack.attributes.items() if a.judge]
    if judged:
        say("\n".join(["\nJudges:", *judged]))


def _print_measurements(pack: "Pack", pole: "Pole", given: "Schedule | None") -> None:
    from dlmengine.steering.optimal import efficiency, verdict
    from dlmengine.steering.schedule import resolve, stretch

    if pole.warnings or pole.sensitivity:
        say(f"\n{pole.name}:")
    for warning in pole.warnings:
        say(f"  Warning: {warning}")
    if pole.sensitivity is None:
        return
    say(f"  {verdict(pole.sensitivity)}")
    schedules: dict[str, Schedule] = {"uniform": "uniform"}
    if pole.fractions:
        schedules["adaptive"] = "adaptive"
    if given is not None and (not isinstance(given, dict) or pole.name in given):
        schedules["yours"] = given[pole.name] if isinstance(given, dict) else given
    for name, schedule in schedules.items():
        (spec,) = resolve(pack, {pole.name: 1}, schedule)
        sign = -1 if pack.find(pole.name)[1] else 1
        weights = stretch(sign * spec.alpha.mean(1), len(pole.sensitivity.gain))
        value, low, high = efficiency(weights.tolist(), pole.sensitivity)
        say(f"  {name + ':':<9} cos θ = {value:.2f}, 95% interval {low:.2f} to {high:.2f}")
