"""What is refused at once. Each limit is far above real use; docs/generating.md lists them."""

from numbers import Integral

from dlmengine.errors import InputError

MAX_STEPS = 65_536
MAX_LENGTH = 131_072
MAX_PROMPT_CHARACTERS = 1_000_000
MAX_SAMPLES_PER_PROMPT = 100_000
MAX_BATCH_SIZE = 4_096
MAX_EXAMPLES = 10_000
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1_000
MAX_BANS = 1_000
MAX_BAN_CHARACTERS = 100
MAX_BIASES = 1_024
MAX_NO_REPEAT = 64
MAX_PATTERN_CHARACTERS = 200_000  # of a regex, also one made from a schema
MAX_PATTERN_STATES = 20_000
MAX_PATTERN_TRANSITIONS = 500_000  # from a state, by a class of tokens that act alike
MAX_PATTERN_BLOCK = 1_024
MAX_SEED = 2**63 - 1
# Far larger states overflow inside an RMS norm, which then returns zeros rather than NaN.
MAX_STRENGTH = 1e9


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number, not {value!r:.80}.")
    if not least <= int(value) <= most:
        raise InputError(f"{name} must be from {least} to {most}, not {value}.")
    return int(value)
