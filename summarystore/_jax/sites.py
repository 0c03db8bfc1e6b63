"""Says where an equation of a jaxpr stands: its line of the user's code, its pass and its layer."""

import dataclasses
import functools
import os
import sys
import sysconfig
import types

from jax.extend.core import JaxprEqn

# A line in one of these is never the answer. The line that called it is, and that of a model
# library is shown beside it.
_MODEL_LIBRARIES = ("flax", "equinox", "haiku", "optax")
_LIBRARIES = ("jax", "jaxlib", "jaxtyping", "summarystore", *_MODEL_LIBRARIES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CodeLine:
    """A call in some Python file. `instruction` tells two calls on one line apart."""

    file: str
    number: int
    function: str
    instruction: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Site:
    """Where an operation ran.

    Attributes:
        line: The user's line, or None if the operation came from a library alone.
        library_line: The line in flax, optax or the like that `line` led to, if any.
        at: The iteration of each loop around it, outermost first.
        is_backward: Whether JAX runs it in the backward pass.
        is_differentiated: Whether it belongs to either pass of a gradient.
        follows_gradient: Whether a backward pass has run before it.
    """

    line: CodeLine | None = None
    library_line: CodeLine | None = None
    at: tuple[int, ...] = ()
    is_backward: bool = False
    is_differentiated: bool = False
    follows_gradient: bool = False

    def of(self, eqn: JaxprEqn, *, follows_gradient: bool) -> "Site":
        """Return the site of an equation in the jaxpr that runs at this one."""
        is_backward = self.is_backward
        # JAX notes each transformation among an equation's names, outermost first.
        names = [entry.name for entry in eqn.source_info.name_stack.stack]
        for name in names:
            if name in ("transpose", "rematted_computation"):
                is_backward = name == "transpose"
        line, library_line = _lines_of(eqn)
        return Site(
            line=line or self.line,
            library_line=library_line if line else library_line or self.library_line,
            at=self.at,
            is_backward=is_backward,
            is_differentiated=self.is_differentiated or "jvp" in names or "transpose" in names,
            follows_gradient=follows_gradient,
        )

    def in_iteration(self, i: int) -> "Site":
        return dataclasses.replace(self, at=(*self.at, i))


def _lines_of(eqn: JaxprEqn) -> tuple[CodeLine | None, CodeLine | None]:
    """Return the user's innermost line, and the innermost one of a model library within that."""
    traceback, in_library = eqn.source_info.traceback, None
    if traceback is None:
        return None, None

    def line(code: types.CodeType, instruction: int) -> CodeLine:
        return CodeLine(
            file=code.co_filename,
            number=traceback.code_addr2line(code, instruction),
            function=code.co_qualname.rpartition("<locals>.")[2],
            instruction=instruction,
        )

    for code, instruction in zip(*traceback.raw_frames(), strict=True):
        if _is_users(code.co_filename):
            return line(code, instruction), in_library
        if in_library is None and _is_in(_MODEL_LIBRARIES, code.co_filename):
            in_library = line(code, instruction)
        if code.co_name.startswith("trace_to_jaxpr"):
            # JAX traces a jitted function such as `jnp.linalg.norm` once and caches it, so the
            # frames beyond this one belong to its first caller, who may be someone else.
            break
    return None, in_library


@functools.cache
def _is_in(libraries: tuple[str, ...], file: str) -> bool:
    folders = [sys.modules[name].__path__[0] for name in libraries if name in sys.modules]
    return file.startswith(tuple(folder + os.sep for folder in folders))


@functools.cache
def _is_users(file: str) -> bool:
    if file.startswith("<frozen ") or _is_in(_LIBRARIES, file):
        return False
    return "site-packages" in file or not file.startswith(sysconfig.get_path("stdlib") + os.sep)
