from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JobSpec(_message.Message):
    __slots__ = ("batch", "topology", "cost", "datasets", "weights", "revision", "stage", "share_prefixes")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    SHARE_PREFIXES_FIELD_NUMBER: _ClassVar[int]
    batch: BatchSpec
    topology: Topology
    cost: CostModel
    datasets: _containers.RepeatedScalarFieldContainer[str]
    weights: _containers.RepeatedScalarFieldContainer[float]
    revision: int
    stage: Stage
    share_prefixes: bool
    def __init__(self, batch: _Optional[_Union[BatchSpec, _Mapping]] = ..., topology: _Optional[_Union[Topology, _Mapping]] = ..., cost: _Optional[_Union[CostModel, _Mapping]] = ..., datasets: _Optional[_Iterable[str]] = ..., weights: _Optional[_Iterable[float]] = ..., revision: _Optional[int] = ..., stage: _Optional[_Union[Stage, _Mapping]] = ..., share_prefixes: bool = ...) -> None: ...

class Stage(_message.Message):
    __slots__ = ("number", "first_iteration", "cursors")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FIRST_ITERATION_FIELD_NUMBER: _ClassVar[int]
    CURSORS_FIELD_NUMBER: _ClassVar[int]
    number: int
    first_iteration: int
    cursors: _containers.RepeatedCompositeFieldContainer[DatasetCursor]
    def __init__(self, number: _Optional[int] = ..., first_iteration: _Optional[int] = ..., cursors: _Optional[_Iterable[_Union[DatasetCursor, _Mapping]]] = ...) -> None: ...

class DatasetCursor(_message.Message):
    __slots__ = ("stream", "taken")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    TAKEN_FIELD_NUMBER: _ClassVar[int]
    stream: int
    taken: _containers.RepeatedCompositeFieldContainer[Taken]
    def __init__(self, stream: _Optional[int] = ..., taken: _Optional[_Iterable[_Union[Taken, _Mapping]]] = ...) -> None: ...

class Taken(_message.Message):
    __slots__ = ("samples", "long_samples", "seed", "shuffle", "seq_length", "overlong", "long_rows_above")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    LONG_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SEQ_LENGTH_FIELD_NUMBER: _ClassVar[int]
    OVERLONG_FIELD_NUMBER: _ClassVar[int]
    LONG_ROWS_ABOVE_FIELD_NUMBER: _ClassVar[int]
    samples: int
    long_samples: int
    seed: int
    shuffle: bool
    seq_length: int
    overlong: str
    long_rows_above: int
    def __init__(self, samples: _Optional[int] = ..., long_samples: _Optional[int] = ..., seed: _Optional[int] = ..., shuffle: bool = ..., seq_length: _Optional[int] = ..., overlong: _Optional[str] = ..., long_rows_above: _Optional[int] = ...) -> None: ...

class BatchSpec(_message.Message):
    __slots__ = ("global_batch_size", "global_batch_tokens", "seed", "seq_length", "overlong", "shuffle", "epochs", "train_tokens", "blend_by", "long_rows_above", "long_rows_weight")
    GLOBAL_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_BATCH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SEQ_LENGTH_FIELD_NUMBER: _ClassVar[int]
    OVERLONG_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    TRAIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLEND_BY_FIELD_NUMBER: _ClassVar[int]
    LONG_ROWS_ABOVE_FIELD_NUMBER: _ClassVar[int]
    LONG_ROWS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    global_batch_size: int
    global_batch_tokens: int
    seed: int
    seq_length: int
    overlong: str
    shuffle: bool
    epochs: int
    train_tokens: int
    blend_by: str
    long_rows_above: int
    long_rows_weight: float
    def __init__(self, global_batch_size: _Optional[int] = ..., global_batch_tokens: _Optional[int] = ..., seed: _Optional[int] = ..., seq_length: _Optional[int] = ..., overlong: _Optional[str] = ..., shuffle: bool = ..., epochs: _Optional[int] = ..., train_tokens: _Optional[int] = ..., blend_by: _Optional[str] = ..., long_rows_above: _Optional[int] = ..., long_rows_weight: _Optional[float] = ...) -> None: ...

class Topology(_message.Message):
    __slots__ = ("ranks", "ranks_per_node", "max_tokens_per_rank", "sync", "pipeline_stages", "min_cp_size", "max_cp_size", "sample_multiple", "pack_multiple", "round_multiple", "allowed_cp_sizes", "ring", "recompute_budgets", "recompute_by_round", "max_patches_per_rank")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    RANKS_PER_NODE_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_PER_RANK_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_STAGES_FIELD_NUMBER: _ClassVar[int]
    MIN_CP_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_CP_SIZE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_MULTIPLE_FIELD_NUMBER: _ClassVar[int]
    PACK_MULTIPLE_FIELD_NUMBER: _ClassVar[int]
    ROUND_MULTIPLE_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_CP_SIZES_FIELD_NUMBER: _ClassVar[int]
    RING_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_BUDGETS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_BY_ROUND_FIELD_NUMBER: _ClassVar[int]
    MAX_PATCHES_PER_RANK_FIELD_NUMBER: _ClassVar[int]
    ranks: int
    ranks_per_node: int
    max_tokens_per_rank: int
    sync: str
    pipeline_stages: int
    min_cp_size: int
    max_cp_size: int
    sample_multiple: int
    pack_multiple: int
    round_multiple: int
    allowed_cp_sizes: _containers.RepeatedScalarFieldContainer[int]
    ring: str
    recompute_budgets: _containers.RepeatedScalarFieldContainer[int]
    recompute_by_round: bool
    max_patches_per_rank: int
    def __init__(self, ranks: _Optional[int] = ..., ranks_per_node: _Optional[int] = ..., max_tokens_per_rank: _Optional[int] = ..., sync: _Optional[str] = ..., pipeline_stages: _Optional[int] = ..., min_cp_size: _Optional[int] = ..., max_cp_size: _Optional[int] = ..., sample_multiple: _Optional[int] = ..., pack_multiple: _Optional[int] = ..., round_multiple: _Optional[int] = ..., allowed_cp_sizes: _Optional[_Iterable[int]] = ..., ring: _Optional[str] = ..., recompute_budgets: _Optional[_Iterable[int]] = ..., recompute_by_round: bool = ..., max_patches_per_rank: _Optional[int] = ...) -> None: ...

class Recompute(_message.Message):
    __slots__ = ("layers", "attention")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    layers: int
    attention: bool
    def __init__(self, layers: _Optional[int] = ..., attention: bool = ...) -> None: ...

class CostModel(_message.Message):
    __slots__ = ("per_token", "per_token_squared", "per_microbatch", "per_hop", "hop_per_token_in_node", "hop_per_token_across_nodes", "window", "window_per_token_squared", "halo_per_token_in_node", "halo_per_token_across_nodes", "per_exchange", "exchange_per_token_in_node", "exchange_per_token_across_nodes", "weight_traffic", "recompute_layer_share", "recompute_attention_share", "recompute_transfer_share", "recompute_hop_share", "per_patch", "per_patch_squared")
    PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PER_TOKEN_SQUARED_FIELD_NUMBER: _ClassVar[int]
    PER_MICROBATCH_FIELD_NUMBER: _ClassVar[int]
    PER_HOP_FIELD_NUMBER: _ClassVar[int]
    HOP_PER_TOKEN_IN_NODE_FIELD_NUMBER: _ClassVar[int]
    HOP_PER_TOKEN_ACROSS_NODES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    WINDOW_PER_TOKEN_SQUARED_FIELD_NUMBER: _ClassVar[int]
    HALO_PER_TOKEN_IN_NODE_FIELD_NUMBER: _ClassVar[int]
    HALO_PER_TOKEN_ACROSS_NODES_FIELD_NUMBER: _ClassVar[int]
    PER_EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_PER_TOKEN_IN_NODE_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_PER_TOKEN_ACROSS_NODES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_LAYER_SHARE_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_ATTENTION_SHARE_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_TRANSFER_SHARE_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_HOP_SHARE_FIELD_NUMBER: _ClassVar[int]
    PER_PATCH_FIELD_NUMBER: _ClassVar[int]
    PER_PATCH_SQUARED_FIELD_NUMBER: _ClassVar[int]
    per_token: float
    per_token_squared: float
    per_microbatch: float
    per_hop: float
    hop_per_token_in_node: float
    hop_per_token_across_nodes: float
    window: int
    window_per_token_squared: float
    halo_per_token_in_node: float
    halo_per_token_across_nodes: float
    per_exchange: float
    exchange_per_token_in_node: float
    exchange_per_token_across_nodes: float
    weight_traffic: float
    recompute_layer_share: float
    recompute_attention_share: float
    recompute_transfer_share: float
    recompute_hop_share: float
    per_patch: float
    per_patch_squared: float
    def __init__(self, per_token: _Optional[float] = ..., per_token_squared: _Optional[float] = ..., per_microbatch: _Optional[float] = ..., per_hop: _Optional[float] = ..., hop_per_token_in_node: _Optional[float] = ..., hop_per_token_across_nodes: _Optional[float] = ..., window: _Optional[int] = ..., window_per_token_squared: _Optional[float] = ..., halo_per_token_in_node: _Optional[float] = ..., halo_per_token_across_nodes: _Optional[float] = ..., per_exchange: _Optional[float] = ..., exchange_per_token_in_node: _Optional[float] = ..., exchange_per_token_across_nodes: _Optional[float] = ..., weight_traffic: _Optional[float] = ..., recompute_layer_share: _Optional[float] = ..., recompute_attention_share: _Optional[float] = ..., recompute_transfer_share: _Optional[float] = ..., recompute_hop_share: _Optional[float] = ..., per_patch: _Optional[float] = ..., per_patch_squared: _Optional[float] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("run_id", "rank", "world_rank", "world_size", "host", "run_name")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    RUN_NAME_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    rank: int
    world_rank: int
    world_size: int
    host: str
    run_name: str
    def __init__(self, run_id: _Optional[str] = ..., rank: _Optional[int] = ..., world_rank: _Optional[int] = ..., world_size: _Optional[int] = ..., host: _Optional[str] = ..., run_name: _Optional[str] = ...) -> None: ...

class OpenJobRequest(_message.Message):
    __slots__ = ("spec", "member", "obeys_row_settings")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    OBEYS_ROW_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    spec: JobSpec
    member: Member
    obeys_row_settings: bool
    def __init__(self, spec: _Optional[_Union[JobSpec, _Mapping]] = ..., member: _Optional[_Union[Member, _Mapping]] = ..., obeys_row_settings: bool = ...) -> None: ...

class JobInfo(_message.Message):
    __slots__ = ("datasets", "cp_sizes", "iterations", "longest_sample", "planner_version", "paired")
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    CP_SIZES_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    LONGEST_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    PLANNER_VERSION_FIELD_NUMBER: _ClassVar[int]
    PAIRED_FIELD_NUMBER: _ClassVar[int]
    datasets: _containers.RepeatedCompositeFieldContainer[DatasetRef]
    cp_sizes: _containers.RepeatedScalarFieldContainer[int]
    iterations: int
    longest_sample: int
    planner_version: int
    paired: bool
    def __init__(self, datasets: _Optional[_Iterable[_Union[DatasetRef, _Mapping]]] = ..., cp_sizes: _Optional[_Iterable[int]] = ..., iterations: _Optional[int] = ..., longest_sample: _Optional[int] = ..., planner_version: _Optional[int] = ..., paired: bool = ...) -> None: ...

class DatasetRef(_message.Message):
    __slots__ = ("source", "fingerprint", "files")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    source: DataSource
    fingerprint: str
    files: _containers.RepeatedCompositeFieldContainer[DataFile]
    def __init__(self, source: _Optional[_Union[DataSource, _Mapping]] = ..., fingerprint: _Optional[str] = ..., files: _Optional[_Iterable[_Union[DataFile, _Mapping]]] = ...) -> None: ...

class DataSource(_message.Message):
    __slots__ = ("path", "column", "split", "mock", "mask_columns", "ignore_columns", "renumber_positions")
    PATH_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    MOCK_FIELD_NUMBER: _ClassVar[int]
    MASK_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    RENUMBER_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    path: str
    column: str
    split: str
    mock: str
    mask_columns: _containers.RepeatedScalarFieldContainer[str]
    ignore_columns: _containers.RepeatedScalarFieldContainer[str]
    renumber_positions: bool
    def __init__(self, path: _Optional[str] = ..., column: _Optional[str] = ..., split: _Optional[str] = ..., mock: _Optional[str] = ..., mask_columns: _Optional[_Iterable[str]] = ..., ignore_columns: _Optional[_Iterable[str]] = ..., renumber_positions: bool = ...) -> None: ...

class DataFile(_message.Message):
    __slots__ = ("name", "digest")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class CloseJobRequest(_message.Message):
    __slots__ = ("member",)
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    member: Member
    def __init__(self, member: _Optional[_Union[Member, _Mapping]] = ...) -> None: ...

class CloseJobResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StreamPlansRequest(_message.Message):
    __slots__ = ("open", "acknowledged", "end")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    open: OpenStream
    acknowledged: int
    end: EndStream
    def __init__(self, open: _Optional[_Union[OpenStream, _Mapping]] = ..., acknowledged: _Optional[int] = ..., end: _Optional[_Union[EndStream, _Mapping]] = ...) -> None: ...

class OpenStream(_message.Message):
    __slots__ = ("spec", "member", "start", "stop", "window", "planner_version", "fingerprints")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    PLANNER_VERSION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    spec: JobSpec
    member: Member
    start: int
    stop: int
    window: int
    planner_version: int
    fingerprints: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, spec: _Optional[_Union[JobSpec, _Mapping]] = ..., member: _Optional[_Union[Member, _Mapping]] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ..., window: _Optional[int] = ..., planner_version: _Optional[int] = ..., fingerprints: _Optional[_Iterable[str]] = ...) -> None: ...

class EndStream(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PlanSlice(_message.Message):
    __slots__ = ("iteration", "digest", "rounds", "microbatches", "summary", "idle_recompute")
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    MICROBATCHES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    IDLE_RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    iteration: int
    digest: str
    rounds: int
    microbatches: _containers.RepeatedCompositeFieldContainer[Assignment]
    summary: PlanSummary
    idle_recompute: _containers.RepeatedCompositeFieldContainer[Recompute]
    def __init__(self, iteration: _Optional[int] = ..., digest: _Optional[str] = ..., rounds: _Optional[int] = ..., microbatches: _Optional[_Iterable[_Union[Assignment, _Mapping]]] = ..., summary: _Optional[_Union[PlanSummary, _Mapping]] = ..., idle_recompute: _Optional[_Iterable[_Union[Recompute, _Mapping]]] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("round", "first_rank", "cp_size", "samples", "predicted_seconds", "last_for_group", "recompute", "prefixes")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    CP_SIZE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAST_FOR_GROUP_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    round: int
    first_rank: int
    cp_size: int
    samples: Samples
    predicted_seconds: float
    last_for_group: bool
    recompute: Recompute
    prefixes: Prefixes
    def __init__(self, round: _Optional[int] = ..., first_rank: _Optional[int] = ..., cp_size: _Optional[int] = ..., samples: _Optional[_Union[Samples, _Mapping]] = ..., predicted_seconds: _Optional[float] = ..., last_for_group: bool = ..., recompute: _Optional[_Union[Recompute, _Mapping]] = ..., prefixes: _Optional[_Union[Prefixes, _Mapping]] = ...) -> None: ...

class Prefixes(_message.Message):
    __slots__ = ("order", "shared")
    ORDER_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    order: _containers.RepeatedScalarFieldContainer[int]
    shared: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, order: _Optional[_Iterable[int]] = ..., shared: _Optional[_Iterable[int]] = ...) -> None: ...

class Samples(_message.Message):
    __slots__ = ("datasets", "rows", "starts", "lengths")
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    datasets: _containers.RepeatedScalarFieldContainer[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, datasets: _Optional[_Iterable[int]] = ..., rows: _Optional[_Iterable[int]] = ..., starts: _Optional[_Iterable[int]] = ..., lengths: _Optional[_Iterable[int]] = ...) -> None: ...

class PlanSummary(_message.Message):
    __slots__ = ("samples", "tokens", "padding_tokens", "predicted_seconds", "lower_bound_seconds", "tokens_by_cp_size", "truncated_tokens", "dropped_tokens", "dropped_rows", "split_rows", "tokens_by_recompute", "datasets", "shared_tokens", "images", "patches")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PADDING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_BY_CP_SIZE_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_ROWS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_BY_RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    SHARED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    samples: int
    tokens: int
    padding_tokens: int
    predicted_seconds: float
    lower_bound_seconds: float
    tokens_by_cp_size: _containers.RepeatedCompositeFieldContainer[CpTokens]
    truncated_tokens: int
    dropped_tokens: int
    dropped_rows: int
    split_rows: int
    tokens_by_recompute: _containers.RepeatedCompositeFieldContainer[RecomputeTokens]
    datasets: _containers.RepeatedCompositeFieldContainer[DatasetUse]
    shared_tokens: int
    images: int
    patches: int
    def __init__(self, samples: _Optional[int] = ..., tokens: _Optional[int] = ..., padding_tokens: _Optional[int] = ..., predicted_seconds: _Optional[float] = ..., lower_bound_seconds: _Optional[float] = ..., tokens_by_cp_size: _Optional[_Iterable[_Union[CpTokens, _Mapping]]] = ..., truncated_tokens: _Optional[int] = ..., dropped_tokens: _Optional[int] = ..., dropped_rows: _Optional[int] = ..., split_rows: _Optional[int] = ..., tokens_by_recompute: _Optional[_Iterable[_Union[RecomputeTokens, _Mapping]]] = ..., datasets: _Optional[_Iterable[_Union[DatasetUse, _Mapping]]] = ..., shared_tokens: _Optional[int] = ..., images: _Optional[int] = ..., patches: _Optional[int] = ...) -> None: ...

class DatasetUse(_message.Message):
    __slots__ = ("samples", "tokens", "epochs", "taken", "long_epochs", "long_taken")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    TAKEN_FIELD_NUMBER: _ClassVar[int]
    LONG_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    LONG_TAKEN_FIELD_NUMBER: _ClassVar[int]
    samples: int
    tokens: int
    epochs: float
    taken: int
    long_epochs: float
    long_taken: int
    def __init__(self, samples: _Optional[int] = ..., tokens: _Optional[int] = ..., epochs: _Optional[float] = ..., taken: _Optional[int] = ..., long_epochs: _Optional[float] = ..., long_taken: _Optional[int] = ...) -> None: ...

class RecomputeTokens(_message.Message):
    __slots__ = ("kind", "tokens")
    KIND_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    tokens: int
    def __init__(self, kind: _Optional[str] = ..., tokens: _Optional[int] = ...) -> None: ...

class CpTokens(_message.Message):
    __slots__ = ("cp_size", "tokens")
    CP_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    cp_size: int
    tokens: int
    def __init__(self, cp_size: _Optional[int] = ..., tokens: _Optional[int] = ...) -> None: ...

class PlanLengthsRequest(_message.Message):
    __slots__ = ("lengths", "topology", "cost", "planner_version", "ties", "prefixes", "images")
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    PLANNER_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIES_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    topology: Topology
    cost: CostModel
    planner_version: int
    ties: _containers.RepeatedScalarFieldContainer[int]
    prefixes: Prefixes
    images: Images
    def __init__(self, lengths: _Optional[_Iterable[int]] = ..., topology: _Optional[_Union[Topology, _Mapping]] = ..., cost: _Optional[_Union[CostModel, _Mapping]] = ..., planner_version: _Optional[int] = ..., ties: _Optional[_Iterable[int]] = ..., prefixes: _Optional[_Union[Prefixes, _Mapping]] = ..., images: _Optional[_Union[Images, _Mapping]] = ...) -> None: ...

class Images(_message.Message):
    __slots__ = ("counts", "patches")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    patches: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., patches: _Optional[_Iterable[int]] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("microbatches", "rounds", "predicted_seconds", "lower_bound_seconds", "padding_tokens", "planner_version", "tied", "model_layers", "shared_tokens", "images", "patches")
    MICROBATCHES_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PADDING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PLANNER_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIED_FIELD_NUMBER: _ClassVar[int]
    MODEL_LAYERS_FIELD_NUMBER: _ClassVar[int]
    SHARED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    microbatches: _containers.RepeatedCompositeFieldContainer[Microbatch]
    rounds: int
    predicted_seconds: float
    lower_bound_seconds: float
    padding_tokens: int
    planner_version: int
    tied: bool
    model_layers: int
    shared_tokens: int
    images: int
    patches: int
    def __init__(self, microbatches: _Optional[_Iterable[_Union[Microbatch, _Mapping]]] = ..., rounds: _Optional[int] = ..., predicted_seconds: _Optional[float] = ..., lower_bound_seconds: _Optional[float] = ..., padding_tokens: _Optional[int] = ..., planner_version: _Optional[int] = ..., tied: bool = ..., model_layers: _Optional[int] = ..., shared_tokens: _Optional[int] = ..., images: _Optional[int] = ..., patches: _Optional[int] = ...) -> None: ...

class Microbatch(_message.Message):
    __slots__ = ("round", "first_rank", "cp_size", "samples", "predicted_seconds", "recompute", "prefixes", "tower_seconds")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    CP_SIZE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    TOWER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    round: int
    first_rank: int
    cp_size: int
    samples: _containers.RepeatedScalarFieldContainer[int]
    predicted_seconds: float
    recompute: Recompute
    prefixes: Prefixes
    tower_seconds: float
    def __init__(self, round: _Optional[int] = ..., first_rank: _Optional[int] = ..., cp_size: _Optional[int] = ..., samples: _Optional[_Iterable[int]] = ..., predicted_seconds: _Optional[float] = ..., recompute: _Optional[_Union[Recompute, _Mapping]] = ..., prefixes: _Optional[_Union[Prefixes, _Mapping]] = ..., tower_seconds: _Optional[float] = ...) -> None: ...

class ReportProgressRequest(_message.Message):
    __slots__ = ("member", "progress", "spec")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    member: Member
    progress: _containers.RepeatedCompositeFieldContainer[Progress]
    spec: JobSpec
    def __init__(self, member: _Optional[_Union[Member, _Mapping]] = ..., progress: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ..., spec: _Optional[_Union[JobSpec, _Mapping]] = ...) -> None: ...

class ReportProgressResponse(_message.Message):
    __slots__ = ("proposed_cost",)
    PROPOSED_COST_FIELD_NUMBER: _ClassVar[int]
    proposed_cost: CostModel
    def __init__(self, proposed_cost: _Optional[_Union[CostModel, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("iteration", "step_seconds", "wait_seconds", "microbatches", "summary", "status")
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MICROBATCHES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    iteration: int
    step_seconds: float
    wait_seconds: float
    microbatches: _containers.RepeatedCompositeFieldContainer[MicrobatchTiming]
    summary: PlanSummary
    status: RunStatus
    def __init__(self, iteration: _Optional[int] = ..., step_seconds: _Optional[float] = ..., wait_seconds: _Optional[float] = ..., microbatches: _Optional[_Iterable[_Union[MicrobatchTiming, _Mapping]]] = ..., summary: _Optional[_Union[PlanSummary, _Mapping]] = ..., status: _Optional[_Union[RunStatus, _Mapping]] = ...) -> None: ...

class RunStatus(_message.Message):
    __slots__ = ("loss", "valid_loss", "tokens", "iterations", "seconds_left")
    LOSS_FIELD_NUMBER: _ClassVar[int]
    VALID_LOSS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    loss: float
    valid_loss: float
    tokens: int
    iterations: int
    seconds_left: float
    def __init__(self, loss: _Optional[float] = ..., valid_loss: _Optional[float] = ..., tokens: _Optional[int] = ..., iterations: _Optional[int] = ..., seconds_left: _Optional[float] = ...) -> None: ...

class MicrobatchTiming(_message.Message):
    __slots__ = ("round", "first_rank", "cp_size", "tokens", "squared_tokens", "seconds", "wait_seconds", "window_squares", "halo_tokens", "recompute", "patches", "patch_squares")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    FIRST_RANK_FIELD_NUMBER: _ClassVar[int]
    CP_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SQUARED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_SQUARES_FIELD_NUMBER: _ClassVar[int]
    HALO_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTE_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    PATCH_SQUARES_FIELD_NUMBER: _ClassVar[int]
    round: int
    first_rank: int
    cp_size: int
    tokens: int
    squared_tokens: float
    seconds: float
    wait_seconds: float
    window_squares: float
    halo_tokens: float
    recompute: Recompute
    patches: float
    patch_squares: float
    def __init__(self, round: _Optional[int] = ..., first_rank: _Optional[int] = ..., cp_size: _Optional[int] = ..., tokens: _Optional[int] = ..., squared_tokens: _Optional[float] = ..., seconds: _Optional[float] = ..., wait_seconds: _Optional[float] = ..., window_squares: _Optional[float] = ..., halo_tokens: _Optional[float] = ..., recompute: _Optional[_Union[Recompute, _Mapping]] = ..., patches: _Optional[float] = ..., patch_squares: _Optional[float] = ...) -> None: ...

class GetStatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ServiceStats(_message.Message):
    __slots__ = ("state", "version", "planner_version", "uptime_seconds", "datasets", "jobs", "planned_batches")
    STATE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PLANNER_VERSION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    PLANNED_BATCHES_FIELD_NUMBER: _ClassVar[int]
    state: str
    version: str
    planner_version: int
    uptime_seconds: float
    datasets: _containers.RepeatedCompositeFieldContainer[DatasetStats]
    jobs: _containers.RepeatedCompositeFieldContainer[JobStats]
    planned_batches: int
    def __init__(self, state: _Optional[str] = ..., version: _Optional[str] = ..., planner_version: _Optional[int] = ..., uptime_seconds: _Optional[float] = ..., datasets: _Optional[_Iterable[_Union[DatasetStats, _Mapping]]] = ..., jobs: _Optional[_Iterable[_Union[JobStats, _Mapping]]] = ..., planned_batches: _Optional[int] = ...) -> None: ...

class DatasetStats(_message.Message):
    __slots__ = ("name", "fingerprint", "rows", "skipped_rows")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
    name: str
    fingerprint: str
    rows: int
    skipped_rows: int
    def __init__(self, name: _Optional[str] = ..., fingerprint: _Optional[str] = ..., rows: _Optional[int] = ..., skipped_rows: _Optional[int] = ...) -> None: ...

class JobStats(_message.Message):
    __slots__ = ("run_id", "state", "reason", "datasets", "revision", "world_size", "seconds_since_progress", "queue_depth", "queue_capacity", "planned_iterations", "completed_iterations", "planning_seconds", "wait_seconds", "ranks", "missing_ranks", "slowest_ranks", "tokens_per_second", "measured_step_seconds", "predicted_step_seconds", "bound_ratio", "totals", "fit", "slow_ranks", "run_name", "missing_rank_count", "stage", "status")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_DEPTH_FIELD_NUMBER: _ClassVar[int]
    QUEUE_CAPACITY_FIELD_NUMBER: _ClassVar[int]
    PLANNED_ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    PLANNING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    MISSING_RANKS_FIELD_NUMBER: _ClassVar[int]
    SLOWEST_RANKS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    MEASURED_STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BOUND_RATIO_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    FIT_FIELD_NUMBER: _ClassVar[int]
    SLOW_RANKS_FIELD_NUMBER: _ClassVar[int]
    RUN_NAME_FIELD_NUMBER: _ClassVar[int]
    MISSING_RANK_COUNT_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    state: str
    reason: str
    datasets: _containers.RepeatedScalarFieldContainer[str]
    revision: int
    world_size: int
    seconds_since_progress: float
    queue_depth: int
    queue_capacity: int
    planned_iterations: int
    completed_iterations: int
    planning_seconds: Percentiles
    wait_seconds: float
    ranks: _containers.RepeatedCompositeFieldContainer[RankStats]
    missing_ranks: _containers.RepeatedScalarFieldContainer[int]
    slowest_ranks: _containers.RepeatedScalarFieldContainer[int]
    tokens_per_second: float
    measured_step_seconds: float
    predicted_step_seconds: float
    bound_ratio: float
    totals: PlanSummary
    fit: CostFit
    slow_ranks: _containers.RepeatedCompositeFieldContainer[SlowRank]
    run_name: str
    missing_rank_count: int
    stage: int
    status: RunStatus
    def __init__(self, run_id: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., datasets: _Optional[_Iterable[str]] = ..., revision: _Optional[int] = ..., world_size: _Optional[int] = ..., seconds_since_progress: _Optional[float] = ..., queue_depth: _Optional[int] = ..., queue_capacity: _Optional[int] = ..., planned_iterations: _Optional[int] = ..., completed_iterations: _Optional[int] = ..., planning_seconds: _Optional[_Union[Percentiles, _Mapping]] = ..., wait_seconds: _Optional[float] = ..., ranks: _Optional[_Iterable[_Union[RankStats, _Mapping]]] = ..., missing_ranks: _Optional[_Iterable[int]] = ..., slowest_ranks: _Optional[_Iterable[int]] = ..., tokens_per_second: _Optional[float] = ..., measured_step_seconds: _Optional[float] = ..., predicted_step_seconds: _Optional[float] = ..., bound_ratio: _Optional[float] = ..., totals: _Optional[_Union[PlanSummary, _Mapping]] = ..., fit: _Optional[_Union[CostFit, _Mapping]] = ..., slow_ranks: _Optional[_Iterable[_Union[SlowRank, _Mapping]]] = ..., run_name: _Optional[str] = ..., missing_rank_count: _Optional[int] = ..., stage: _Optional[int] = ..., status: _Optional[_Union[RunStatus, _Mapping]] = ...) -> None: ...

class CostFit(_message.Message):
    __slots__ = ("cost", "error", "observations")
    COST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    cost: CostModel
    error: float
    observations: int
    def __init__(self, cost: _Optional[_Union[CostModel, _Mapping]] = ..., error: _Optional[float] = ..., observations: _Optional[int] = ...) -> None: ...

class SlowRank(_message.Message):
    __slots__ = ("world_rank", "slowdown")
    WORLD_RANK_FIELD_NUMBER: _ClassVar[int]
    SLOWDOWN_FIELD_NUMBER: _ClassVar[int]
    world_rank: int
    slowdown: float
    def __init__(self, world_rank: _Optional[int] = ..., slowdown: _Optional[float] = ...) -> None: ...

class Percentiles(_message.Message):
    __slots__ = ("p50", "p90", "p99")
    P50_FIELD_NUMBER: _ClassVar[int]
    P90_FIELD_NUMBER: _ClassVar[int]
    P99_FIELD_NUMBER: _ClassVar[int]
    p50: float
    p90: float
    p99: float
    def __init__(self, p50: _Optional[float] = ..., p90: _Optional[float] = ..., p99: _Optional[float] = ...) -> None: ...

class RankStats(_message.Message):
    __slots__ = ("world_rank", "rank", "host", "state", "cursor", "completed_iterations", "step_seconds", "wait_seconds", "seconds_since_seen")
    WORLD_RANK_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_SEEN_FIELD_NUMBER: _ClassVar[int]
    world_rank: int
    rank: int
    host: str
    state: str
    cursor: int
    completed_iterations: int
    step_seconds: float
    wait_seconds: float
    seconds_since_seen: float
    def __init__(self, world_rank: _Optional[int] = ..., rank: _Optional[int] = ..., host: _Optional[str] = ..., state: _Optional[str] = ..., cursor: _Optional[int] = ..., completed_iterations: _Optional[int] = ..., step_seconds: _Optional[float] = ..., wait_seconds: _Optional[float] = ..., seconds_since_seen: _Optional[float] = ...) -> None: ...
