"""NVIDIA's operations in LLVM IR. Only `mma`, `wgmma`, `st.async` and `lop3` need inline PTX."""

from collections.abc import Mapping, Sequence

from kcc.emit import nvptx_mma
from kcc.emit.llvm_ir import Backend, Rule, Writer
from kcc.ir import Kernel, Operation, Value
from kcc.ir.types import TENSOR_MAP

_NVVM = "@llvm.nvvm"
_MAP_TO_PEER = f"call ptr addrspace(7) {_NVVM}.mapa.shared.cluster(@0, $1)"
_ODD_RANK_BIT = 1 << 24
"""A shared address holds its workgroup's rank from here up (CUTLASS, Sm100MmaPeerBitMask)."""
_LOAD_FORMS = {
    "tensor.load": ("tile.2d", "$3"),
    "tensor.load_3d": ("tile.3d", "$3, $4"),
    "tensor.gather": ("tile.gather4.2d", "$3, $4, $5, $6"),
}
_NARROW_FORMS = {
    "fp8_e4m3": "e4m3x2.rn",
    "fp8_e5m2": "e5m2x2.rn",
    "fp4_e2m1": "e2m1x2.rn.satfinite",
}
_KIND_CODES = {"f16": 0, "f8f6f4": 2, "i8": 3}
_COLUMNS_PER_REGISTER = 2
"""A warpgroup's 128 lanes share 64 rows."""


def _call(intrinsic: str) -> str:
    return f"call void {_NVVM}.{intrinsic}"


def _shared_symbol(kernel: Kernel) -> str:
    return f"@{kernel.symbol}_shared"


def _header(kernel: Kernel, parameters: Sequence[str]) -> str:
    # Without grid_constant a tensor map is copied to the stack, where TMA cannot read it.
    by_value = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'
    declared = (
        text.replace("ptr", by_value, 1) if value.type == TENSOR_MAP else text
        for text, value in zip(parameters, kernel.body.arguments, strict=True)
    )
    # ptxas ignores setmaxnreg unless it knows the register count at entry, which these two fix.
    attributes = f'convergent "nvvm.reqntid"="{kernel.threads}"'
    attributes += f' "nvvm.minctasm"="{kernel.resident_workgroups}"'
    if kernel.cluster_size > 1:
        attributes += f' "nvvm.cluster_dim"="{kernel.cluster_size},1,1"'
    return (
        f"{_shared_symbol(kernel)} = external addrspace(3) global [0 x i8], align 1024\n"
        f"define ptx_kernel void @{kernel.symbol}({', '.join(declared)}) {attributes} {{"
    )


def _elect(writer: Writer, operation: Operation) -> str:
    outcome = writer.let(f"call {{i32, i1}} {_NVVM}.elect.sync(i32 -1)")
    return writer.let(f"extractvalue {{i32, i1}} {outcome}, 1")


def _narrow(writer: Writer, operation: Operation) -> str:
    form = _NARROW_FORMS[str(operation.attributes["dtype"])]
    codes = writer.let(writer.expand(f"call i16 {_NVVM}.ff.to.{form}($1, $0)", operation))
    return writer.let(f"zext i16 {codes} to i32")


def _widen(writer: Writer, operation: Operation) -> str:
    form = str(operation.attributes["dtype"]).removeprefix("fp8_")
    pair = writer.let(writer.expand(f"call <2 x half> {_NVVM}.{form}x2.to.f16x2.rn($0)", operation))
    return writer.cast("fpext", pair, "<2 x half>", writer.type(operation.results[0].type))


def _wait_for_phase(writer: Writer, operation: Operation) -> None:
    form, hint = (".tl", ", i32 $hint") if operation.attributes["hint"] else ("", "")
    attempt = f"call i1 {_NVVM}.mbarrier.try.wait.parity{form}.scope.$scope.space.cta(@0, $1{hint})"
    attempt = writer.expand(attempt, operation)
    again, done = writer.fresh("spin"), writer.fresh("woken")
    writer.do(f"br label %{again}")
    writer.start(again)
    writer.do(f"br i1 {writer.let(attempt)}, label %{done}, label %{again}")
    writer.start(done)


def _arrive_at(writer: Writer, operation: Operation) -> None:
    # With cluster scope instead, ptxas adds a memory barrier that costs a third of the speed.
    remote = writer.expand(_MAP_TO_PEER, operation)
    arrive = f"{_NVVM}.mbarrier.arrive.scope.cta.space.cluster"
    writer.do(f"call void {arrive}(ptr addrspace(7) {writer.let(remote)}, i32 1)")


def _peer_address(writer: Writer, operation: Operation) -> str:
    remote = writer.expand(_MAP_TO_PEER, operation)
    return writer.let(f"ptrtoint ptr addrspace(7) {writer.let(remote)} to i32")


def _peer_store(writer: Writer, operation: Operation) -> None:
    text = (
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
        "[$0], {$2, $3, $4, $5}, [$1];"
    )
    operands = ", ".join(map(writer.typed, operation.operands))
    writer.do(f'call void asm sideeffect "{text}", "r,r,f,f,f,f,~{{memory}}"({operands})')


def _query_response(query: str) -> Rule:
    def rule(writer: Writer, operation: Operation) -> str:
        response = writer.let(writer.expand("bitcast $0 to i128", operation))
        call = f"call $type {_NVVM}.clusterlaunchcontrol.query_cancel.{query}(i128 {response})"
        return writer.let(writer.expand(call, operation))

    return rule


def _tensor_load(writer: Writer, operation: Operation) -> None:
    *_, barrier, ranks = operation.operands
    form, rows = _LOAD_FORMS[operation.name]
    destination = writer.let(writer.expand("addrspacecast @1 to ptr addrspace(7)", operation))
    signalled, group = writer.shared(barrier), 0
    if operation.attributes["pair"]:
        address = writer.let(f"ptrtoint {signalled} to i32")
        in_even = writer.let(f"and i32 {address}, {~_ODD_RANK_BIT}")
        signalled, group = (
            f"ptr addrspace(3) {writer.let(f'inttoptr i32 {in_even} to ptr addrspace(3)')}",
            2,
        )
    flags = f"{writer.typed(ranks)}, i64 0, i1 $multicast, i1 0, i32 {group}"
    operands = f"ptr addrspace(7) {destination}, {signalled}, $0, $2, {rows}, {flags}"
    writer.do(writer.expand(_call(f"cp.async.bulk.tensor.g2s.{form}({operands})"), operation))


def _in_tensor_memory(template: str, *positions: int) -> Rule:
    """A call whose operands at `positions` are addresses there, for each `{}` in turn."""

    def rule(writer: Writer, operation: Operation) -> None:
        addresses = (_tensor_address(writer, operation.operands[each]) for each in positions)
        kind = _KIND_CODES.get(str(operation.attributes.get("kind")))
        writer.do(writer.expand(_call(template.format(*addresses, kind=kind)), operation))

    return rule


def _tensor_address(writer: Writer, address: Value) -> str:
    return f"ptr addrspace(6) {writer.let(f'inttoptr {writer.typed(address)} to ptr addrspace(6)')}"


def _read_tensor_memory(writer: Writer, operation: Operation) -> str:
    type, address = operation.results[0].type, _tensor_address(writer, operation.operands[0])
    columns = writer.let(
        f"call {writer.type(type)} {_NVVM}.tcgen05.ld.32x32b.x{type.length}({address}, i1 0)"
    )
    writer.do(_call("tcgen05.wait.ld()"))
    return columns


def _tied(writer: Writer, text: str, sum: Value, inputs: Sequence[tuple[str, str]] = ()) -> str:
    """Inline PTX that updates every register of `sum` in place."""
    count, whole = sum.type.length, writer.typed(sum)
    constraints = [*["=f"] * count, *map(str, range(count)), *(kind for kind, _ in inputs)]
    operands = [f"float {writer.let(f'extractvalue {whole}, {each}')}" for each in range(count)]
    operands += [operand for _, operand in inputs]
    return writer.let(
        f'call {writer.type(sum.type)} asm sideeffect "{text}", '
        f'"{",".join(constraints)},~{{memory}}"({", ".join(operands)}) convergent'
    )


def _wgmma(writer: Writer, operation: Operation) -> str:
    sum, first, second, accumulate = operation.operands
    count, attributes = sum.type.length, operation.attributes
    dtypes = [str(attributes[f"{role}_dtype"]).removeprefix("fp8_") for role in ("first", "second")]
    shape = f"m64n{count * _COLUMNS_PER_REGISTER}k{attributes['depth']}"
    registers = ", ".join(f"${each}" for each in range(count))
    inputs, first_text, flags = [("l", writer.typed(first))], f"${2 * count}", ["1", "1"]
    if first.type.length > 1:  # In registers.
        inputs = [("r", part) for part in writer.elements(first)]
        first_text = "{" + ", ".join(f"${2 * count + each}" for each in range(4)) + "}"
    if dtypes[0] in ("bf16", "f16"):  # Only those can be transposed, and only in shared memory.
        roles = ["first"] * (first.type.length == 1) + ["second"]
        flags += [str(attributes[f"{role}_transposed"]) for role in roles]
    types = ["f32", *dtypes]
    if dtypes[0] == "int8":  # Its operands cannot be negated.
        types, flags = ["s32", "s8", "s8"], []
    rest = 2 * count + len(inputs)
    text = (
        f"wgmma.mma_async.sync.aligned.{shape}.{'.'.join(types)} {{{registers}}}, "
        f"{first_text}, ${rest}, {', '.join([f'${rest + 1}', *flags])};"
    )
    inputs += [("l", writer.typed(second)), ("b", writer.typed(accumulate))]
    return _tied(writer, text, sum, inputs)


def _local_tensor_load(writer: Writer, operation: Operation) -> None:
    form, rows = _LOAD_FORMS[operation.name]
    operands = f"@1, {writer.shared(operation.operands[-2])}, $0, $2, {rows}, i64 0, i1 0"
    writer.do(writer.expand(_call(f"cp.async.bulk.tensor.g2s.cta.{form}({operands})"), operation))


_RULES: Mapping[str, Rule] = {
    **nvptx_mma.RULES,
    # ptxas orders instructions for itself, and its barriers wait for shared memory.
    "pin": "",
    "wait.shared": "",
    "opaque": lambda writer, operation: writer.name(operation.operands[0]),
    "thread": f"call i32 {_NVVM}.read.ptx.sreg.tid.x()",
    "workgroup": f"call i32 {_NVVM}.read.ptx.sreg.ctaid.x()",
    "workgroup.y": f"call i32 {_NVVM}.read.ptx.sreg.ctaid.y()",
    "workgroups": f"call i32 {_NVVM}.read.ptx.sreg.nctaid.x()",
    "first_lane": f"call i32 {_NVVM}.shfl.sync.idx.i32(i32 -1, $0, i32 0, i32 31)",
    "exp2": f"call float {_NVVM}.ex2.approx.ftz($0)",
    "reciprocal": f"call float {_NVVM}.rcp.approx.ftz.f($0)",
    "log2": f"call float {_NVVM}.lg2.approx.ftz.f($0)",
    "sqrt": f"call float {_NVVM}.sqrt.approx.ftz.f($0)",
    "rsqrt": f"call float {_NVVM}.rsqrt.approx.ftz.f($0)",
    "narrow": _narrow,
    "widen": _widen,
    "permute": f"call i32 {_NVVM}.prmt($0, $1, $2)",
    # Left to itself, ptxas spends an instruction on each constant.
    "mask_or": 'call i32 asm "lop3.b32 ${0}, ${1}, ${2}, ${3}, 0xea;", "=r,r,r,r"($0, $1, $2)',
    "shuffle": f"call float {_NVVM}.shfl.sync.idx.f32(i32 -1, $0, $1, i32 31)",
    "elect": _elect,
    "global.add": 'atomicrmw fadd $0, $1 syncscope("device") monotonic, $align',
    "shared.store_matrices": _call("stmatrix.sync.aligned.m8n8.x4.b16(@0, $1, $2, $3, $4)"),
    "shared.store_transposed": _call("stmatrix.sync.aligned.m8n8.x4.trans.b16(@0, $1, $2, $3, $4)"),
    "pin.value": 'call float asm sideeffect "", "=f,0"($0)',
    "warp.sync": _call("bar.warp.sync(i32 -1)"),
    "workgroup.sync": _call("barrier.cta.sync.aligned.all(i32 0)"),
    "warps.sync": _call("barrier.cta.sync.aligned.count($0, i32 $threads)"),
    # Relaxed, since all that it must order is what `mbarrier.publish` has released.
    "cluster.sync": _call("barrier.cluster.arrive.relaxed()\n") + _call("barrier.cluster.wait()"),
    "cluster.sync.ordered": _call("barrier.cluster.arrive()\n") + _call("barrier.cluster.wait()"),
    "proxy.fence": _call("fence.proxy.async.shared_cta()"),
    "grid.wait_for_previous": _call("griddepcontrol.wait()"),
    "grid.allow_next": _call("griddepcontrol.launch.dependents()"),
    "registers.grow": _call("setmaxnreg.inc.sync.aligned.u32(i32 $count)"),
    "registers.shrink": _call("setmaxnreg.dec.sync.aligned.u32(i32 $count)"),
    "wait.matrix": _call("wgmma.wait_group.sync.aligned(i64 $count)"),
    "wait.stores": _call("cp.async.bulk.wait.group(i32 $count)"),
    "wait.stores.read": _call("cp.async.bulk.wait.group.read(i32 $count)"),
    "mbarrier.init": _call("mbarrier.init.shared(@0, i32 $arrivals)"),
    "mbarrier.publish": _call("fence.mbarrier_init.release.cluster()"),
    "mbarrier.expect": f"call i64 {_NVVM}.mbarrier.arrive.expect.tx.scope.cta.space.cta(@0, $1)",
    "mbarrier.arrive": f"call i64 {_NVVM}.mbarrier.arrive.scope.cta.space.cta(@0, i32 1)",
    "mbarrier.arrive_at": _arrive_at,
    "mbarrier.wait": _wait_for_phase,
    "launch.cancel": _call("clusterlaunchcontrol.try_cancel.async.shared(@0, @1)"),
    "launch.cancel_for_cluster": _call(
        "clusterlaunchcontrol.try_cancel.async.multicast.shared(@0, @1)"
    ),
    "launch.was_cancelled": _query_response("is_canceled"),
    "launch.cancelled_workgroup": _query_response("get_first_ctaid.x"),
    "peer.address": _peer_address,
    "peer.store": _peer_store,
    "tensor.prefetch": _call("cp.async.bulk.tensor.prefetch.tile.2d($0, $1, $2, i64 0, i1 0)"),
    "tensor.prefetch_map": _call("prefetch.tensormap($0)"),
    **dict.fromkeys(_LOAD_FORMS, _tensor_load),
    "tensor.store": _call("cp.async.bulk.tensor.s2g.tile.2d(@1, $0, $2, $3, i64 0, i1 0)"),
    "tensor.store_3d": _call("cp.async.bulk.tensor.s2g.tile.3d(@1, $0, $2, $3, $4, i64 0, i1 0)"),
    "tensor.scatter": _call(
        "cp.async.bulk.tensor.s2g.tile.scatter4.2d(@1, $0, $2, $3, $4, $5, $6, i64 0, i1 0)"
    ),
    "tensor.commit": _call("cp.async.bulk.commit.group()"),
    "chunk.copy": _call("cp.async.cg.shared.global.16.s(@0, $1, $2)"),
    "chunk.commit": _call("cp.async.commit.group()"),
    "wait.loads": _call("cp.async.wait.group(i32 $count)"),
    "chunk.drain": _call("cp.async.wait.all()"),
    "mbarrier.arrive_after_copies": _call("cp.async.mbarrier.arrive.noinc.shared(@0)"),
    "tmem.allocate": _call("tcgen05.alloc.shared.cg$group(@0, i32 $columns)\n")
    + _call("tcgen05.relinq.alloc.permit.cg$group()"),
    "tmem.free": _in_tensor_memory("tcgen05.dealloc.cg$group({}, i32 $columns)", 0),
    "tmem.release": _call("tcgen05.fence.before.thread.sync()"),
    "tmem.acquire": _call("tcgen05.fence.after.thread.sync()"),
    "tmem.copy_scales": _in_tensor_memory("tcgen05.cp.32x128b_warpx4.cg$group({}, $1)", 0),
    "tmem.mma": _in_tensor_memory(
        "tcgen05.mma.shared({}, $1, $2, $3, $4, i32 {kind}, i32 $group, i32 0)", 0
    ),
    "tmem.mma.scaled": _in_tensor_memory(
        "tcgen05.mma.shared.$kind.block_scale.block$block"
        "({}, $1, $2, $3, $4, {}, {}, i32 $group, i32 0)",
        0,
        5,
        6,
    ),
    "tmem.commit": _call("tcgen05.commit.shared.cg$group(@0)"),
    "tmem.commit_to": _call("tcgen05.commit.mc.shared.cg$group(@0, $1)"),
    "tmem.load": _read_tensor_memory,
    "wgmma.fence": _call("wgmma.fence.sync.aligned()"),
    "wgmma": _wgmma,
    "wgmma.commit": _call("wgmma.commit_group.sync.aligned()"),
    # LLVM does not know that a wait changes the registers, and would move their uses above it.
    "wgmma.result": lambda writer, operation: _tied(writer, "", operation.operands[0]),
}

NVPTX = Backend(
    triple="nvptx64-nvidia-cuda",
    features="+ptx88",
    optimisation=0,  # ptxas does it all again, so these passes would only add to the build time.
    rules=_RULES,
    header=_header,
    shared_symbol=_shared_symbol,
)

# With no clusters, a load into `shared::cluster` becomes a slow call (NVIDIA/cutlass, SM120's TMA).
WITHOUT_CLUSTERS = NVPTX._replace(
    rules={**_RULES, **dict.fromkeys(_LOAD_FORMS, _local_tensor_load)}
)
