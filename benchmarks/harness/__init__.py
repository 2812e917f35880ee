"""Process control, timers, FLOP counting and plots that the benchmark cases share."""
