"""Measures a long case in named parts, and stores each part as soon as it is complete."""

import fnmatch
from concurrent.futures import ThreadPoolExecutor, as_completed


def select_parts(names, patterns, skipped_names=()):
    """Returns the `names` that match any of the glob `patterns`, except for `skipped_names`."""
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise SystemExit(f"no part matches {pattern!r}; the parts are {', '.join(names)}")
    return [
        name
        for name in names
        if name not in skipped_names and any(fnmatch.fnmatch(name, x) for x in patterns)
    ]


def measure_parts(case, names, quick, store_part):
    """Calls `store_part(name, case.measure_part(name, quick))` for each of `names`.

    `case.PARALLEL_PARTS` parts run at once, by default one. A part that fails does not stop the
    others. Returns the names of the failed parts.
    """
    failed_names = []
    pool = ThreadPoolExecutor(getattr(case, "PARALLEL_PARTS", 1))
    try:
        names_by_future = {pool.submit(case.measure_part, name, quick): name for name in names}
        for future in as_completed(names_by_future):
            name = names_by_future[future]
            if error := future.exception():
                failed_names.append(name)
                print(name, "failed:", error, flush=True)
            else:
                store_part(name, future.result())
                print(name, "done", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return failed_names
