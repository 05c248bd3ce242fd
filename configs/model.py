"""What a device is. Every figure's meaning is stated here, and its value in a TOML file."""

from __future__ import annotations

from typing import Annotated, Literal, Self, cast

from pydantic import Field, model_validator

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.configs.figures import Frozen, Provenance, numbers_in
from ascendsim.configs.system import System

Architecture = Literal["2201", "3510"]
Lanes = Literal["fp32", "fp16", "bf16", "int8", "int16", "int32", "int64"]
CubeRate = Literal[
    "fp16", "bf16", "fp32", "hf32", "int8", "int4", "fp8e4m3", "fp8e5m2", "hf8", "fp4_e2m1"
]
Route = Literal["l0c_to_ub", "ub_to_l1"]
VectorInstruction = Literal[
    "add", "mul", "max", "adds", "muls", "maxs", "abs", "madd",
    "exp", "ln", "sqrt", "div", "div_precise",
    "and", "not", "xor", "shift", "cmp", "cmps", "sel",
    "dup", "copy", "cvt", "brcb", "row_expand", "gather", "transpose", "reorder", "sort",
    "row_sum", "row_max", "block_reduce", "column",
]  # fmt: skip
_KERNEL_FORMATS = ("ND", "NHWC", "NC1HWC0", "FRACTAL_Z")

Cores = Annotated[int, Field(ge=1, le=1024)]
OnChipBytes = Annotated[int, Field(ge=1024, le=1 << 28)]
Bytes = Annotated[int, Field(ge=1, le=1 << 50)]
Rate = Annotated[float, Field(ge=1e-3, le=1e9)]
Amount = Annotated[float, Field(ge=0, le=1e9)]
Share = Annotated[float, Field(ge=0, le=1)]


class Memory(Frozen):
    """Capacities. All but L2 and HBM are per core."""

    ub_bytes: OnChipBytes
    ub_hidden_bytes: Annotated[int, Field(ge=0)]  # Physical, but not offered to PyPTO.
    ub_contested_bytes: Annotated[int, Field(ge=0)]  # Offered, but CANN may keep it for itself.
    l1_bytes: OnChipBytes
    l0a_bytes: OnChipBytes
    l0b_bytes: OnChipBytes
    l0c_bytes: OnChipBytes
    bias_table_bytes: Bytes
    scale_table_bytes: Bytes
    l2_bytes: Bytes
    hbm_bytes: Bytes
    driver_bytes: Annotated[int, Field(ge=0)]  # Of HBM: what no process is offered.
    block_bytes: Annotated[int, Field(ge=8, le=512)]  # Rows in UB and L1 are padded to this.

    @property
    def ub_usable_bytes(self) -> int:
        return self.ub_bytes - self.ub_hidden_bytes

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.ub_usable_bytes < 1024:
            raise ValueError("ub_bytes must exceed ub_hidden_bytes by 1024 or more")
        if self.block_bytes & (self.block_bytes - 1):
            raise ValueError("block_bytes must be a power of two")
        return self


class Bandwidth(Frozen):
    """What all cores share. Sustained rates are shares of a peak, so they follow a changed peak."""

    hbm_peak_gb_s: Rate
    platform_ddr_rate: Rate  # CANN's rough figure. It only scales the peak for a platform file.
    hbm_efficiency: Annotated[float, Field(ge=0.01, le=1.7)]
    hbm_write_cost: Rate  # HBM time of a written byte, in read bytes.
    l2_peak_gb_s: Rate
    l2_read_efficiency: Annotated[float, Field(ge=0.01, le=1.7)]
    l2_write_efficiency: Annotated[float, Field(ge=0.01, le=1.7)]


class Cache(Frozen):
    """How much of L2 is of use."""

    full_hit_share: Annotated[float, Field(ge=0.01, le=0.99)]  # Reuse within this always hits.
    read_crowding: Rate  # How many written bytes one read byte pushes out of L2.
    in_model_resident_share: Share  # How much of L2 holds what the previous kernels wrote.


class Path(Frozen):
    """One core's transfers to or from global memory."""

    bytes_per_cycle: Rate
    l2_latency_ns: Amount
    burst_overhead_bytes: Amount
    l2_cost: Rate  # L2 time of a byte on this path, in bytes on the vector core's path.


class LoadPath(Path):
    same_address_cost: Rate  # A further factor on L2 time where cores read the same data at once.


class OnChipPath(Frozen):
    """Between a cube core and the vector cores beside it."""

    bytes_per_cycle: Rate
    latency_cycles: Amount


class Transfer(Frozen):
    ub_load: LoadPath
    ub_store: Path
    l1_load: LoadPath
    l0c_store: Path
    core_hbm_gb_s: Rate  # The most that one vector core draws from HBM.
    cube_core_hbm_gb_s: Rate
    miss_latency_ns: Amount  # On top of the L2 latency.
    nd_to_nz_latency_ns: Amount
    nd_to_nz_bytes_per_cycle: Amount = 0  # The most that a load converts. 0 sets no limit.
    hidden_latency_share: Share  # How much of the latency passes while a transfer is queued.
    follower_wait_share: Share = 0  # Of a miss, for a core that asks for a line already on its way.
    issue_cycles: Rate  # The least that a transfer holds its pipe.
    padded_row_cycles: Amount  # Per row that must be padded to a block on its way.
    request_bytes: Bytes  # A burst is rounded up to this.
    line_bytes: Bytes
    picked_burst_bytes: Amount = 0  # What HBM loses on a part of a line that an index has picked.
    misaligned_burst_bytes: Amount  # What a burst pays for straddling one more line.
    short_store_cycles: Amount = 0  # The least for a stored burst that is under one block.
    # In SIMT mode a warp's threads each fetch an element, and those in one request share it.
    warp_threads: Annotated[int, Field(ge=1, le=1024)] = 1
    simt_request_cycles: Amount = 0  # With 0, each such element is a burst like any other.
    paths: dict[Route, OnChipPath] = Field({})  # Else data goes through a workspace in L2.

    def path(self, source: str, target: str) -> OnChipPath | None:
        return self.paths.get(cast(Route, f"{source}_to_{target}".lower()))


class InstructionCost(Frozen):
    startup_cycles: Amount
    repeat_cycles: dict[Lanes, Rate]  # A dtype that is absent is widened or emulated.


class Vector(Frozen):
    operands_in: Literal["ub", "registers"]
    intrinsic_subnormals: Literal["kept", "flushed"] = "kept"  # By a bare exp, ln, sqrt or div.
    width_bytes: Annotated[int, Field(ge=8, le=1 << 16)]
    barrier_cycles: Amount  # After each instruction, or each function on a register unit.
    partial_repeat_cycles: Amount  # For masking a row that does not fill its last repeat.
    row_cycles: Amount  # Loop overhead for each row of a tile.
    ub_access_cycles: Amount  # Per register loaded or stored.
    issue_efficiency: Annotated[float, Field(ge=0.05, le=1)]
    emulation_factor: Rate  # Cost of a dtype with no instruction, against the 32-bit one.
    scalar_element_ns: Rate
    scalar_read_ns: Amount = 0  # The vector unit idles while the scalar unit takes a row's result.
    radix_pass_ns: Amount = 0  # The same while it searches one histogram of a radix selection.
    instructions: dict[VectorInstruction, InstructionCost]
    casts: dict[str, str] = Field({})  # For each dtype, those that one instruction turns it into.

    @model_validator(mode="after")
    def _known_dtypes(self) -> Self:
        for source, targets in self.casts.items():
            for name in (source, *targets.split()):
                if name not in tuple(DType):
                    raise ValueError(f"casts names {name!r}, which is no dtype")
        return self

    def cost(self, instruction: str) -> InstructionCost | None:
        return self.instructions.get(cast(VectorInstruction, instruction))

    def has(self, instruction: str, dtype: DType) -> bool:
        cost = self.cost(instruction)
        return cost is not None and dtype.lanes in cost.repeat_cycles


class Cube(Frozen):
    macs_per_cycle: dict[CubeRate, Rate]
    fractal_rows: Annotated[int, Field(ge=1, le=256)]
    hf32_mantissa_bits: Annotated[int, Field(ge=1, le=22)]
    startup_cycles: Amount
    l0a_bytes_per_cycle: Rate
    l0b_bytes_per_cycle: Rate
    table_bytes_per_cycle: Rate  # L1 to the bias and scale tables.
    l0_issue_cycles: Amount
    l0_latency_cycles: Amount

    def rate(self, name: str) -> float:
        if name not in self.macs_per_cycle:
            raise InputError(f"the cube has no rate for {name}. Add it to cube.macs_per_cycle.")
        return self.macs_per_cycle[name]


class LaunchCosts(Frozen):
    base_us: Amount
    per_core_us: Amount  # For each core after the first.
    barrier_us: Amount  # Between two stages of one kernel.
    # Scalar set-up, on top of the base, for what a kernel does beyond streaming flat tensors.
    strided_setup_us: Amount  # Broadcast, sliced or reduced operands.
    cube_setup_us: Amount
    mixed_setup_us: Amount = 0  # The library dequantises on vector cores, which must meet the cube.
    # A library operator with its own algorithm first reads its tiling and its tables.
    operator_setup_us: Amount = 0
    # Inside a model the instruction cache is cold, and the cores that work fetch the code in turn.
    code_fetch_us: Amount = 0  # For a kernel that streams flat tensors.
    code_fetch_per_core_us: Amount = 0
    strided_fetch_factor: Amount = 1  # How many times as long a kernel that reduces waits for it.
    medium_fetch_factor: Amount = 1  # The same for one that broadcasts, or has a simple algorithm.
    cube_fetch_factor: Amount = 1
    # Once L2 was flushed, a library kernel with medium or long code fetches part of it again.
    flushed_per_core_us: Amount = 0
    reduction_setup_us: Amount = 0  # For each reduction. No built-in chip has it.


class Runtime(Frozen):
    """PyPTO's task runtime, in which on-chip CPUs hand subgraphs to the cores."""

    startup_us: Amount = 0  # Until the CPUs have begun. msprof counts it, and the swimlane not.
    stitch_us: Amount = 0  # To add one iteration's tasks to a batch, while the batch before runs.
    schedulers: Cores
    scheduler_cycles_per_task: Amount  # To dispatch it, see it end and release its successors.
    dispatch_cycles: Amount = 0  # The part of those that passes before it starts.
    task_start_us: Amount  # From dispatch until the core begins.
    task_setup_us: Amount = 0  # From then until its first transfer.
    completion_us: Amount  # Until a finished task is noticed.
    task_cores: Literal["one kind", "mixed"] = "one kind"  # Whether cube and vector may share one.

    @property
    def mixes_cores(self) -> bool:
        return self.task_cores == "mixed"


class Scalar(Frozen):
    """The unit of each core that computes addresses and issues the other pipes' instructions."""

    operation_ns: Amount  # One addition, comparison or branch.
    issue_ns: Amount  # To set up one call of a vector or transfer routine.
    multiply_ns: Amount = 0  # For the library's general matmul to set up a multiply and its moves.
    gm_read_ns: Amount  # One element from global memory that its cache does not hold.
    gm_write_ns: Amount  # One element of a scatter, which goes as a transfer of its own.


class Triton(Frozen):
    """Triton-Ascend's launches, and the habits of its compiler."""

    base_us: Amount
    dispatch_ns: Amount  # For each block. They are handed to the cores one after another.
    block_setup_ns: Amount  # On its core, before a block's first instruction.
    defaults: Literal["overlapping", "plain"]  # Whether it multibuffers and shares vector work.


class Host(Frozen):
    """The CPU that issues a die's launches, one after another."""

    launch_us: Amount  # To hand one kernel to the runtime.
    call_us: Amount  # What a torch call costs before its first launch.
    triton_call_us: Amount  # The same for a Triton kernel, whose launcher is Python.
    collective_call_us: Amount  # The same for a collective.
    replay_us: Amount  # To submit a captured graph, however many kernels it has.
    server_step_us: Amount  # The die waits so long while a server prepares each step.


class AiCpu(Frozen):
    """The Arm cores on a die, which run the library's kernels that the AI cores lack."""

    cores: Cores
    launch_ns: Amount  # What the smallest kernel takes.
    element_ns: Amount  # On one core: for each element, or each comparison of a sort.


class Indexing(Frozen):
    """The library's Index and IndexPut. A run is what one index selects: all the later axes."""

    axes: Literal["adjacent", "any"]  # Which indexed axes the AI cores take.
    # With shorter runs, a tensor is transposed so that its indexed axes come first.
    least_picked_run_elements: Annotated[int, Field(ge=0)]
    least_put_run_elements: Annotated[int, Field(ge=0)]
    # Within both of these, a put stays on the AI cores whatever its dtype.
    small_put_indices: Annotated[int, Field(ge=0)]
    small_put_run_elements: Annotated[int, Field(ge=0)]


class Library(Frozen):
    """How the vendor's own kernels, which `replay` stands in for, are written."""

    # Norms, softmax and swiglu work on whole rows, as many at a time as make up this tile.
    row_buffers: Annotated[int, Field(ge=1, le=2)]
    row_tile_elements: Annotated[int, Field(ge=0)]  # 0: the best tile.
    # In a model an elementwise op gets a core for so many elements. 0: as many cores as is best.
    flat_core_elements: Annotated[int, Field(ge=0)] = 0
    broadcast_core_elements: Annotated[int, Field(ge=0)] = 0
    # The next three are by kernel. One that is not listed takes any dtype, densely and as it lies.
    core_dtypes: dict[str, str]  # Those that the AI cores take. The others go to the AI CPU.
    strided_ranks: dict[str, Annotated[int, Field(ge=0)]]  # Up to this rank it reads any view.
    formats: dict[str, str]  # Of its first inputs, and then of its result.
    indexing: Indexing

    @model_validator(mode="after")
    def _known_names(self) -> Self:
        for table, known in (("core_dtypes", tuple(DType)), ("formats", _KERNEL_FORMATS)):
            for kernel, names in getattr(self, table).items():
                if unknown := [name for name in names.split() if name not in known]:
                    raise ValueError(
                        f"{table}.{kernel} names {unknown[0]!r}. Choose from {', '.join(known)}"
                    )
        return self


class ErrorRange(Frozen):
    """Measured over predicted time, for 8 in 10 of the kernels that the fit had not seen."""

    low: Rate
    high: Rate
    rows: Annotated[int, Field(ge=1)]
    measured_on: str
    sources: Annotated[int, Field(ge=0)] = 0  # Left out in turn. With 0, problems were instead.
    # What those kernels were. One that is not given sets no limit.
    ops: str = ""
    caches: str = ""
    shortest_us: Amount = 0
    longest_us: Amount = 0

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.low > self.high:
            raise ValueError("low is above high")
        return self


class Device(Frozen):
    """One chip, or one die of an A3 package."""

    name: str
    product: str
    architecture: Architecture
    memory_system: str  # Chips with the same one share their fitted HBM figures.
    verdicts: Literal["observed", "borrowed"] = "borrowed"  # Whether PyPTO 0.2.0 compiles for it.
    cube_cores: Cores
    vector_cores: Cores
    clock_mhz: Annotated[float, Field(ge=1, le=1e5)]
    memory: Memory
    bandwidth: Bandwidth
    cache: Cache
    transfer: Transfer
    vector: Vector
    cube: Cube
    launch: LaunchCosts
    runtime: Runtime
    scalar: Scalar
    triton: Triton
    library: Library
    ai_cpu: AiCpu
    host: Host
    system: System = Field(exclude=True, repr=False)  # How it is linked to other dies.
    accuracy: dict[str, ErrorRange] = Field(default={}, repr=False)  # By op family, or runtime.
    provenance: dict[str, Provenance] = Field(repr=False)  # By dotted key.

    def figures(self) -> dict[str, float]:
        """Every number, by dotted key."""
        return numbers_in(self.model_dump(exclude={"provenance", "accuracy"}))

    def cores_of(self, unit: str) -> int:
        return self.cube_cores if unit == "cube" else self.vector_cores

    def bytes_per_cycle(self, gb_s: float) -> float:
        return gb_s * 1e3 / self.clock_mhz

    def cycles(self, ns: float) -> float:
        return ns * self.clock_mhz / 1e3
