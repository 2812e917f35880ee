"""One module per benchmark case, grouped by what it measures.

Each defines `measure_case(quick)`, which returns a JSON-serialisable result, and
`format_result(result)`, which returns Markdown. The optional `plot_result(result)` returns a
Matplotlib figure.

A long case replaces `measure_case` with `list_parts(quick)`, which returns names, and
`measure_part(name, quick)`. `result["parts"]` then maps the name of each part measured so far to
its result. The optional `PARALLEL_PARTS` is the number of parts that run at once.
"""
