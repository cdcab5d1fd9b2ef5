"""mismatch: compares what compiled code does with what eager mode does.

| File | Job |
|---|---|
| comparison.py | Checks each call of a graph, forward and backward |
| gradients.py | Listens to that call's real backward pass |
| snapshot.py, replay.py | Run a graph again on copies of its inputs |
| modes.py, difference.py | Tell a fault from rounding, and from other random numbers |
| narrow.py, cut.py | Find the stage and the first operation that differs |
| explain.py, repro.py, script.py | Write the finding, and a script that shows it |
| python.py | Checks the trace itself against the Python |
| rehearsal.py, journal.py, objects.py | Run Python, note its side effects, and undo them |
"""
