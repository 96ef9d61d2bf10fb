"""`Op`: a loaded artifact, called like a function.

It remembers at three levels: the whole launch for arrays seen before, a `Signature` for arrays that
differ from those only in their addresses, and a `Family` for those whose shapes differ too.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NoReturn

from kcc.errors import LaunchError
from kcc.runtime import dlpack, packing
from kcc.runtime.arrays import library_of, stream_handle, streams_of
from kcc.runtime.artifact import Artifact
from kcc.runtime.checks import WORKSPACE, Shape, check_sizes, common_device
from kcc.runtime.driver import Driver, Tensor
from kcc.runtime.memo import remember
from kcc.runtime.partitions import MisfitError, Partitions
from kcc.runtime.routes import check_manifest, largest_workspace
from kcc.runtime.signature import Call, Family, Loaded, Signature, evaluating

MEMO_ENTRIES = 4096
"""Room for every layer of a large model at dozens of batch sizes."""

_Key = tuple[tuple[Any, ...], ...]
"""Each array of a call, as `Library.identify` gives it."""


class Op:
    """A compiled matmul, as `kcc.load` returns it. Threads and devices may share one."""

    def __init__(self, artifact: Artifact, driver: Driver) -> None:
        check_manifest(artifact.manifest)
        self.artifact = artifact
        self._manifest = artifact.manifest
        self._driver = driver
        self._rules = {rule.name: rule for rule in artifact.manifest.tensors}
        self._loaded: dict[int, Loaded] = {}
        self._families: dict[Hashable, Family] = {}
        self._identified: dict[Hashable, tuple[Family, tuple[int, ...]]] = {}
        """A family of torch's or CuPy's arrays, with the bytes that each one's strides count."""
        self._signatures: dict[Hashable, Signature] = {}
        self._calls: dict[Hashable, tuple[Call, Partitions, Callable[[], int], int]] = {}

    def __repr__(self) -> str:
        return (
            f"<kcc op {self._manifest.name}({', '.join(self._rules)}) for {self._manifest.target}>"
        )

    def __call__(self, a: Any, b: Any, out: Any, *, stream: Any = None, **tensors: Any) -> None:
        """Check the arguments and launch, on `stream` or else the tensors' current stream."""
        try:
            key: _Key = (
                library_of(type(a)).identify(a),
                library_of(type(b)).identify(b),
                library_of(type(out)).identify(out),
            )
            for name, array in tensors.items():
                if array is not None:
                    key += ((*library_of(type(array)).identify(array), name),)
        except Exception:  # Not all are torch's or CuPy's. The full check says if that is wrong.
            key = ()
        known = self._calls.get(key)
        if known is None:
            if key:
                family, call = self._prepare_identified(key, a, b, out, tensors, stream)
            else:
                family, call = self._prepare(a, b, out, tensors, stream)
            known = call, family.loaded.partitions, family.streams.current, family.loaded.ordinal
            if key:
                remember(self._calls, key, known, MEMO_ENTRIES)
        call, partitions, current_stream, ordinal = known
        handle = current_stream() if stream is None else stream_handle(stream, ordinal)
        try:
            call[partitions[handle]](handle)
        except MisfitError:
            call.launch_afresh(handle)

    def __getitem__(self, name: str) -> NoReturn:
        raise LaunchError(f"{self._manifest.name} is one op, not a bundle; call it as it is")

    def bind(
        self, a: Any, b: Any, out: Any, *, stream: Any = None, **tensors: Any
    ) -> Callable[[], None]:
        """Check the arguments once, and return a function that launches with them.

        It keeps the tensors alive. Unless `stream` is given, each launch goes to the stream that is
        current at that moment, so a graph can capture it.
        """
        family, call = self._prepare(a, b, out, tensors, stream)
        partitions, current_stream = family.loaded.partitions, family.streams.current
        given = None if stream is None else family.stream_of(stream)

        def launch() -> None:
            handle = current_stream() if given is None else given
            try:
                call[partitions[handle]](handle)
            except MisfitError:
                call.launch_afresh(handle)

        vars(launch)["_keeps_alive"] = stream
        return launch

    def pack(self, name: str, array: Any) -> Any:
        """The argument `name` in the layout that the kernel reads; `array` if that is the usual."""
        if name not in self._rules:
            raise self._wrong_name(name, "not expected")
        with evaluating(self._manifest):
            return packing.pack(self._rules[name], array, self._manifest.sizes)

    def workspace_bytes(self, m: int, n: int, k: int) -> int:
        """A size for `workspace` that is enough at this shape, on any device. It needs no GPU."""
        with evaluating(self._manifest):
            sizes = check_sizes(self._manifest, {"m": m, "n": n, "k": k})
            return largest_workspace(self._manifest, sizes)

    def _prepare(
        self, a: Any, b: Any, out: Any, keywords: Mapping[str, Any], stream: Any
    ) -> tuple[Family, Call]:
        """The call keeps the arrays' memory alive."""
        family, tensors = self._describe(self._by_name(a, b, out, keywords))
        shapes = tuple([each.shape for each in tensors.values()])
        strides_bytes = tuple([each.strides_bytes for each in tensors.values()])
        unplaced = family, shapes, strides_bytes
        if (signature := self._signatures.get(unplaced)) is None:
            signature = remember(self._signatures, unplaced, Signature(*unplaced), MEMO_ENTRIES)
        reach = {
            name: tensor if self._is_written(name) else replace(tensor, writable=False)
            for name, tensor in tensors.items()
        }
        call = Call(signature, [tensor.address for tensor in tensors.values()], reach)
        handle = family.stream_of(stream)
        call.prepare(handle)
        for tensor in tensors.values():
            if handle and isinstance(tensor.owner, dlpack.Export):
                dlpack.export(tensor.owner.array, handle)  # Makes that stream wait for it.
        return family, call

    def _prepare_identified(
        self, key: _Key, a: Any, b: Any, out: Any, keywords: Mapping[str, Any], stream: Any
    ) -> tuple[Family, Call]:
        """For torch's and CuPy's arrays. The call keeps none alive, so it may be remembered."""
        columns = tuple(zip_longest(*key))  # Only keywords have the last, which is their names.
        addresses, unplaced = columns[0], columns[1:]
        if (signature := self._signatures.get(unplaced)) is None:
            shapes, strides, kinds = columns[1], columns[2], columns[3:]
            if (known := self._identified.get(kinds)) is None:
                known = self._identify(self._by_name(a, b, out, keywords))
                remember(self._identified, kinds, known, MEMO_ENTRIES)
            family, units_bytes = known
            signature = Signature(family, shapes, _in_bytes(strides, units_bytes))
            remember(self._signatures, unplaced, signature, MEMO_ENTRIES)
        call = Call(signature, addresses, {})
        call.prepare(signature.family.stream_of(stream))
        return signature.family, call

    def _identify(self, arrays: Mapping[str, Any]) -> tuple[Family, tuple[int, ...]]:
        units_bytes = tuple(library_of(type(it)).stride_unit_bytes(it) for it in arrays.values())
        return self._describe(arrays)[0], units_bytes

    def _describe(self, arrays: Mapping[str, Any]) -> tuple[Family, Mapping[str, Tensor]]:
        tensors = {name: self._driver.describe(name, array) for name, array in arrays.items()}
        key: tuple[object, ...] = tuple(
            (name, type(arrays[name]), each.dtype, each.device, each.writable)
            for name, each in tensors.items()
        )
        if (family := self._families.get(key)) is None:
            ordinal = common_device(tensors)
            loaded = self._loaded.get(ordinal) or self._load(ordinal)
            family = Family(loaded, tensors, streams_of(arrays.values()))
            remember(self._families, key, family, MEMO_ENTRIES)
        return family, tensors

    def _is_written(self, name: str) -> bool:
        return name == WORKSPACE or self._rules[name].written

    def _by_name(self, a: Any, b: Any, out: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """In the order of the call."""
        arrays = dict(zip(self._rules, (a, b, out), strict=False))
        for name, array in keywords.items():
            if array is not None:
                if name in arrays or name not in (*self._rules, WORKSPACE):
                    raise self._wrong_name(name, "not expected")
                arrays[name] = array
        for name, rule in self._rules.items():
            if arrays.get(name) is None and not rule.optional:
                raise self._wrong_name(name, "missing")
        return arrays

    def _wrong_name(self, name: str, fault: str) -> LaunchError:
        names = ", ".join(self._rules)
        return LaunchError(f"{name} is {fault}; {self._manifest.name} takes {names}")

    def _load(self, ordinal: int) -> Loaded:
        device = self._driver.device(ordinal)
        return self._loaded.setdefault(ordinal, Loaded(self.artifact, ordinal, device))


@lru_cache(MEMO_ENTRIES)
def _in_bytes(strides: tuple[Shape, ...], units_bytes: tuple[int, ...]) -> tuple[Shape, ...]:
    """Each array's strides, which seldom change with M."""
    pairs = zip(strides, units_bytes, strict=True)
    return tuple([tuple([stride * unit_bytes for stride in each]) for each, unit_bytes in pairs])
