"""Refuse a manifest that cannot be printed as C, or that the C loader has no room for.

A checksum is no signature, so a manifest may say anything. After this, each name that is printed
bare is a harmless word, each variable exists where it is used, and each number fits its field.
"""

import re
from collections.abc import Iterable, Iterator

from kcc.errors import ArtifactError
from kcc.export.expressions import fields_of
from kcc.export.members import DTYPE_CONSTANTS, members_of
from kcc.export.text import IDENTIFIER, MAX_STRING_BYTES, limit, string_bytes
from kcc.expression import Expression, variables_of
from kcc.manifest import Manifest, Route, TensorMap
from kcc.runtime.checks import WORKSPACE_ADDRESS
from kcc.runtime.cuda import DATA_TYPE_OF_BYTES, SWIZZLE_OF_BYTES
from kcc.runtime.routes import check_manifest

_TARGET = re.compile(r"sm_[0-9]{2,4}[af]?|gfx[0-9a-f]{3,8}")
_WORD = re.compile(r"[a-z][a-z0-9_]{0,39}")
_MAX_INT = 2**31 - 1
_RENAME = "if it is one of a program's tensors, rename it in the spec"

# A tensor's name becomes a member's, so it may be no keyword of C or C++, common macro, or other
# word of that structure.
_TAKEN = frozenset(
    re.findall(
        r"\w+",
        """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char16_t
        char32_t char8_t class co_await co_return co_yield compl complex concept const const_cast
        consteval constexpr constinit continue decltype default delete do double dynamic_cast else
        enum errno explicit export extern false float for friend goto if imaginary inline int
        int64_t kcc_dtype kcc_tensor linux long mutable namespace new noexcept noreturn not not_eq
        nullptr operator or or_eq private protected public register reinterpret_cast requires
        restrict return short signed size_t sizeof static static_assert static_cast stderr stdin
        stdout struct switch template this thread_local throw true try typedef typeid typename
        typeof typeof_unqual union unix unsigned using virtual void volatile wchar_t while
        workspace_bytes xor xor_eq""",
    )
)


def vet(manifest: Manifest) -> None:
    check_manifest(manifest)
    for fault in _faults(manifest):
        raise ArtifactError(f"cannot export {manifest.name!r:.60}: its manifest has {fault}")


def _faults(manifest: Manifest) -> Iterator[str]:
    yield from _naming_faults(manifest)
    yield from _outside("a number of sizes", len(manifest.sizes), 0, limit("SIZES"))
    yield from _outside("a number of tensors", len(manifest.tensors), 3, limit("TENSORS"))
    yield from _outside("a number of routes", len(manifest.routes), 1)
    ranks = {rule.name: len(rule.shape) for rule in manifest.tensors if not rule.squeezes}
    known = {f"{name}.shape{axis}" for name, rank in ranks.items() for axis in range(rank)}
    for size in manifest.sizes:
        yield from _unknown([size.value], known)
        yield from _outside("a multiple", size.multiple, 1)
        known.add(size.name)
    for rule in manifest.tensors:
        yield from _unknown(rule.shape, known)
        yield from _outside("a rank", len(rule.shape), 1, limit("RANK"))
        yield from _outside("an alignment", rule.alignment_bytes, 1)
        dtypes = rule.dtype, *rule.other_dtypes
        if rule.other_dtypes and len(DTYPE_CONSTANTS.keys() & dtypes) < len(dtypes):
            yield f"the choice of {', '.join(dtypes):.60}, which kcc_dtype cannot tell apart"
    for kernel in manifest.kernels:
        yield from _too_long(kernel.symbol)
        yield from _outside("a number of threads", kernel.threads, 1)
        yield from _outside("a cluster size", kernel.cluster_size, 1)
        for size_bytes in kernel.dynamic_shared_bytes, kernel.resources.static_shared_bytes:
            yield from _outside("a size of shared memory", size_bytes, 0)
    for route in manifest.routes:
        yield from _route_faults(manifest, route)


def _naming_faults(manifest: Manifest) -> Iterator[str]:
    if not IDENTIFIER.fullmatch(manifest.name):
        yield "a name that is no identifier"
    if not _TARGET.fullmatch(manifest.target):
        yield f"the unknown target {manifest.target!r:.40}"
    sizes = [size.name for size in manifest.sizes]
    for name in *sizes, *(rule.name for rule in manifest.tensors):
        if not _WORD.fullmatch(name) or name in _TAKEN:
            yield f"a size or tensor named {name!r:.60}, which C cannot use; {_RENAME}"
    names = {rule.name for rule in manifest.tensors}
    for member in (each for rule in manifest.tensors for each in members_of(rule)):
        if member.name in names or member.name in _TAKEN:
            yield f"a tensor that needs the member {member.name}, a name that is taken; {_RENAME}"
    if len({*sizes, "units", "resident"}) < len(sizes) + 2:
        yield "two variables of one name"


def _route_faults(manifest: Manifest, route: Route) -> Iterator[str]:
    known, sizes = set(fields_of(manifest)), {size.name for size in manifest.sizes}
    arguments = [argument for launch in route.launches for argument in launch.arguments]
    maps = [argument for argument in arguments if isinstance(argument, TensorMap)]
    most_maps = 0 if manifest.target.startswith("gfx") else limit("MAPS")
    yield from _outside("a number of launches", len(route.launches), 1, limit("LAUNCHES"))
    yield from _outside("a number of arguments", len(arguments), 0, limit("ARGUMENTS"))
    yield from _outside("a number of tensor maps", len(maps), 0, most_maps)
    yield from _unknown([route.workspace_bytes], {*sizes, "units", "resident"})
    yield from _unknown([route.cost], known - {WORKSPACE_ADDRESS})
    for requirement in route.requirements:
        yield from _unknown([requirement.holds], known - {WORKSPACE_ADDRESS})
        yield from _too_long(requirement.message)
    for launch in route.launches:
        yield from _unknown(launch.grid, known)
    for each in arguments:
        if not isinstance(each, TensorMap):
            yield from _unknown([each.value], known)
            continue
        yield from _unknown([each.when, each.address, each.fetches_ahead], known)
        yield from _unknown([*each.extents, *each.strides_bytes, *each.box], known)
        yield from _outside("a tensor map's rank", len(each.box), 1, limit("MAP_RANK"))
        for side in each.box:
            if isinstance(side, int):  # The driver checks the others.
                yield from _outside("a side of a box", side, 1)
        if each.element_bytes not in DATA_TYPE_OF_BYTES:
            yield f"a tensor map with elements of {each.element_bytes} bytes"
        if each.swizzle_bytes not in SWIZZLE_OF_BYTES:
            yield f"a tensor map with a swizzle of {each.swizzle_bytes} bytes"


def _outside(what: str, value: int, least: int, most: int = _MAX_INT) -> Iterator[str]:
    if not least <= value <= most:
        yield f"{what} of {value}; it must be from {least} to {most}"


def _too_long(text: str) -> Iterator[str]:
    return _outside("a text with a length", len(string_bytes(text)), 0, MAX_STRING_BYTES)


def _unknown(expressions: Iterable[Expression], known: set[str]) -> Iterator[str]:
    for expression in expressions:
        for name in variables_of(expression):
            if name not in known:
                yield f"the variable {name!r:.40} where it has no value"
