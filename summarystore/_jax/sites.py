"""Says where an equation of a jaxpr stands: its line of the user's code, its pass and its layer."""

import dataclasses
import functools
import os
import sys
import sysconfig

from jax.extend.core import JaxprEqn

# A line in one of these is never the answer. The line that called it is.
_LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "haiku", "optax", "jaxtyping", "summarystore")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Line:
    """A call in the user's code. `instruction` tells two calls on one line apart."""

    file: str
    number: int
    function: str
    instruction: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Site:
    """Where an operation ran.

    Attributes:
        line: The user's line, or None if the operation came from a library alone.
        at: The iteration of each loop around it, outermost first.
        is_backward: Whether JAX runs it in the backward pass.
    """

    line: Line | None = None
    at: tuple[int, ...] = ()
    is_backward: bool = False

    def of(self, eqn: JaxprEqn) -> "Site":
        """Return the site of an equation in the jaxpr that runs at this one."""
        is_backward = self.is_backward
        # JAX notes each transformation among an equation's names, outermost first.
        for entry in eqn.source_info.name_stack.stack:
            if entry.name in ("transpose", "rematted_computation"):
                is_backward = entry.name == "transpose"
        return Site(line=_line_of(eqn) or self.line, at=self.at, is_backward=is_backward)

    def in_iteration(self, i: int) -> "Site":
        return dataclasses.replace(self, at=(*self.at, i))


def _line_of(eqn: JaxprEqn) -> Line | None:
    traceback = eqn.source_info.traceback
    if traceback is None:
        return None
    for code, instruction in zip(*traceback.raw_frames(), strict=True):
        if _is_users(code.co_filename):
            number = traceback.code_addr2line(code, instruction)
            return Line(
                file=code.co_filename,
                number=number,
                function=code.co_qualname.rpartition("<locals>.")[2],
                instruction=instruction,
            )
        if code.co_name.startswith("trace_to_jaxpr"):
            # JAX traces a jitted function such as `jnp.linalg.norm` once and caches it, so the
            # frames beyond this one belong to its first caller, who may be someone else.
            break
    return None


@functools.cache
def _is_users(file: str) -> bool:
    libraries = [sys.modules[name].__path__[0] for name in _LIBRARIES if name in sys.modules]
    if file.startswith(("<frozen ", *(folder + os.sep for folder in libraries))):
        return False
    return "site-packages" in file or not file.startswith(sysconfig.get_path("stdlib") + os.sep)
