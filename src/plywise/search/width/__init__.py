"""Width-based searches, which prune every state that is not novel.

They run in Python, on any deterministic simulator. Each is a generator that requests one simulator
call at a time, so that the calls of several searches can be batched.
"""
