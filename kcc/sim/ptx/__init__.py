"""An interpreter for PTX, a warp at a time with its lanes vectorised.

`syntax` splits the text, `decoding` matches each statement against the tables of instructions, and
`program` runs the closures that result. `warp` and `knowledge` hold the state.

`passages`, `searches`, `spins` and `repeats` are short cuts, which change no result or verdict.
"""

from kcc.sim.ptx.program import load

__all__ = ["load"]
