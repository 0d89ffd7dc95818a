"""A script: from a regex on stdin to its automaton over bytes on stdout, as JSON.

outlines-core can be neither bounded nor interrupted, and a short regex can take it hours. So it
runs in a process of its own, which the system ends at its limits.
"""

import json
import resource
import sys

CPU_SECONDS, MEMORY = 2, 1 << 30


def main() -> None:
    from outlines_core import Index, Vocabulary

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    if sys.platform == "linux":  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    regex, end = json.load(sys.stdin), 256
    vocabulary = Vocabulary(end, {bytes([byte]): [byte] for byte in range(256)})
    try:
        # The library searches as Perl does, so without \z, a|ab would never reach its b. The empty
        # choice spares it an unanchored search, whose states can be exponentially many. It drops
        # the step after that match unless that matches too, hence the #. ^ matches after the \n.
        index = Index(rf"#\n(?m:{regex})\z|#\z|", vocabulary)
    except ValueError as failure:
        sys.exit(str(failure))
    start, transitions = index.get_initial_state(), index.get_transitions()
    for byte in b"#\n":
        start = transitions.get(start, {}).get(byte)  # None if nothing matches
    edges = [n for state, own in transitions.items() for e in own.items() for n in (state, *e)]
    print(json.dumps({"start": start, "edges": edges}))


if __name__ == "__main__":
    main()
