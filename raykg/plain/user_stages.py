"""A user's stages in plain batches: the two ready-made ones, and the checks around any of them."""

from __future__ import annotations

import io
import json
import math
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import numpy as np

from raykg import checks
from raykg.batches.stage import AtMost, Field, Length, Stage, digest_of_values
from raykg.caching import cached_property
from raykg.kernels.kernel import Array
from raykg.kernels.positives import copy_rows
from raykg.plain.layout import PlainLayout, PlainWork
from raykg_actors import by_value


def as_array(name: str, values: Any) -> Array:
    """A list, an array, or a tensor on any device, as a NumPy array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values  # which NumPy lacks
    return checks.rectangular(name, values)


class Lookup(Stage):
    """Adds the field `name`, which is `values[batch[by]]`.

    Args:
        name: The new field.
        values: Numbers [id, ...], as an array, a tensor or a list. The field has their dtype. A loader copies them.
        by: A field of ids, such as "head", "relation", "negative", "n_id" or "triple_idx".
    """

    def __init__(self, name: str, values: Any, by: str) -> None:
        self.name, self.by = checks.instance("name", name, str), checks.instance("by", by, str)
        self.values, self.reads = as_array(f"the values of {name!r}", values), (by,)
        if not self.values.ndim or self.values.dtype.kind not in "biufc":
            found = f"{self.values.dtype} {list(self.values.shape)}" if self.values.ndim else type(values).__name__
            raise TypeError(f"the values of {name!r} must be numbers in order of id, [id, ...], not {found}")

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        ids = _plain(self, layout).fields[self.by]
        if np.dtype(ids.dtype).kind not in "iu":
            raise ValueError(f"{self.name!r} is looked up by {self.by!r}, which holds {ids.dtype} and not ids")
        if self.by in (*layout.entity_fields, "n_id") and len(self.values) < layout.n_entity:
            raise ValueError(
                f"the values of {self.name!r} need a row for each of the {layout.n_entity:,} entities, "
                f"not {len(self.values):,}"
            )
        return {self.name: Field((*ids.shape, *self.values.shape[1:]), self.values.dtype.name)}

    def fill(self, work: PlainWork) -> None:
        ids = work.read(self.by)
        if not isinstance(ids, list):
            self._take(ids, work.claim(self.name))
            return
        for batch, each in enumerate(ids):
            self._take(each, work.claim_one(self.name, batch, (*each.shape, *self.values.shape[1:])))

    def _take(self, ids: Array, out: Array) -> None:
        checks.in_range(f"{self.by!r}, by which {self.name!r} is looked up,", ids, len(self.values))
        if out.size:  # As raw bits, so that one kernel for each item size serves every type.
            bits = f"u{min(out.itemsize, 8)}"
            table = checks.frozen(np.ascontiguousarray(self.values).reshape(len(self.values), -1).view(bits))
            copy_rows(table, ids.astype(np.int64).reshape(-1), out.reshape(-1).view(bits))
            if not self.values.dtype.isnative:
                out.byteswap(inplace=True)

    def fingerprint(self, source: Any) -> dict[str, Any]:
        return {"by": self.by, "values": digest_of_values(self.values)}


class Map(Stage):
    """Adds fields that your function works out for each batch, in an actor.

    Args:
        function: `function(batch, rng)` returns a dict with an array for each of `fields`, or just the array if there
            is one field. `batch` maps each of `reads` to a read-only NumPy array. `rng` is a NumPy generator keyed by
            the seed, the epoch, the batch and the fields' names. The function must keep no state, and take any random
            numbers from `rng`. A loader copies it, with whatever it refers to.
        reads: The fields that the function needs.
        fields: The fields that it returns, by name.
        axes: Any axes of its own that those fields name, such as `{"path": AtMost(100)}`.
    """

    def __init__(
        self,
        function: Callable[[Mapping[str, Array], np.random.Generator], Any],
        reads: Sequence[str] = (),
        *,
        fields: Mapping[str, Field],
        axes: Mapping[str, Length] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"function must be a function of (batch, rng), not {type(function).__name__}")
        self.function, self.reads = function, _checked_reads("Map", reads)
        self._fields, self._axes = _checked_mapping("Map's fields", fields), _checked_mapping("Map's axes", axes or {})

    def axes(self, layout: PlainLayout) -> dict[str, Length]:
        return self._axes

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        _plain(self, layout)
        return self._fields

    def fill(self, work: PlainWork) -> None:
        given, results = {name: work.read(name) for name in self.reads}, []
        for batch, rng in enumerate(work.generators(f"map {sorted(self._fields)}")):
            result = self.function({name: values[batch] for name, values in given.items()}, rng)
            if len(self._fields) == 1 and result is not None and not isinstance(result, Mapping):
                result = dict.fromkeys(self._fields, result)
            if not isinstance(result, Mapping) or result.keys() != self._fields.keys():
                found = list(result) if isinstance(result, Mapping) else type(result).__name__
                raise ValueError(f"Map's function must return a dict of {list(self._fields)}, not {found}")
            results.append({name: np.array(as_array(name, values)) for name, values in result.items()})
        for name in self._fields:
            work.put(name, [result[name] for result in results])

    def fingerprint(self, source: Any) -> dict[str, Any]:
        return {"reads": self.reads, "arguments": digest_of_values(self.function)}


def _plain(stage: Stage, layout: Any) -> PlainLayout:
    if not isinstance(layout, PlainLayout):
        raise TypeError(f"{type(stage).__name__} is for TripleLoader's stages; for sharded batches, subclass Stage")
    return layout


class UserCopy:
    """A copy of a user's function or stage, with the variables that it uses as they are now. `what` names it in errors.

    With `shares_arrays`, its NumPy arrays are read-only, and all the actors on a node map the same ones.
    """

    def __init__(self, what: str, value: Any, shares_arrays: bool = False) -> None:
        file = io.BytesIO()
        places: dict[int, tuple[int, Array]] = {}

        def leave_out(part: Any) -> int | None:
            if not shares_arrays or type(part) not in (np.ndarray, np.memmap) or part.dtype.hasobject or not part.ndim:
                return None
            return places.setdefault(id(part), (len(places), part))[0]

        try:
            by_value.dump(value, file, cloudpickle, leave_out)
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise TypeError(
                f"{what} is sent to actors with the variables that it uses, so these must pickle: {error}. "
                "Make or import that object inside the function"
            ) from error
        self._what, self._pickled = what, np.frombuffer(file.getvalue(), np.uint8)
        self._arrays = [checks.private(array) for _, array in places.values()]

    @cached_property
    def value(self) -> Any:
        """The copy, in this process."""
        return self.load()

    def load(self) -> Any:
        """A further copy, which may be changed without changing `value`."""
        unpickler = _Unpickler(io.BytesIO(self._pickled.data))
        unpickler.arrays = list(map(checks.frozen, self._arrays))
        return unpickler.load_all()

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.value(*arguments)
        except ModuleNotFoundError as error:
            raise _not_found(self._what, error) from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "value"}


class _Unpickler(by_value.Unpickler):
    arrays: list[Array]

    def persistent_load(self, place: int) -> Array:
        return self.arrays[place]


def _not_found(what: str, error: ModuleNotFoundError) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"{what} needs the module {error.name!r}, which is not found where it runs. Install it on every node or, if it "
        "is your own, import it outside the function, so that it is copied too"
    )


def checked_stages(stages: Any) -> list[UserStage]:
    """A loader's `stages` argument, copied as it is now."""
    if isinstance(stages, Stage):
        stages = [stages]
    if not isinstance(stages, (list, tuple)):
        raise TypeError(f"stages must be a list of raykg.Stage objects, not {type(stages).__name__}")
    for stage in stages:
        if isinstance(stage, type) and issubclass(stage, Stage):
            raise TypeError(f"stages must hold objects, and not classes; write {stage.__name__}(...)")
        if not isinstance(stage, Stage):
            hint = "; wrap a function in raykg.Map" * callable(stage)
            raise TypeError(f"each of stages must be a raykg.Stage, not a {type(stage).__name__}{hint}")
        for method in ("fields", "fill"):
            if getattr(type(stage), method) is getattr(Stage, method) or not callable(getattr(stage, method)):
                raise TypeError(f"the stage {type(stage).__name__} needs the method {method}, as raykg.Stage has it")
    return [UserStage(type(each).__name__, UserCopy(f"the stage {type(each).__name__}", each, True)) for each in stages]


@dataclass(frozen=True, eq=False)
class UserStage(Stage):
    """Runs a copy of a user's stage, and says what is wrong if it declares, reads or writes something amiss."""

    name: str
    copy: UserCopy
    reads: tuple[str, ...] = ()
    declared: dict[str, Field] = field(default_factory=dict)
    named_axes: dict[str, Length] = field(default_factory=dict)
    opened: Any = None

    def after(self, layout: PlainLayout) -> UserStage:
        """The stage with its declarations, for batches that have the fields of `layout` so far."""
        stage, who = self.copy.value, self.name
        reads = _checked_reads(who, stage.reads)
        for name in reads:
            if name not in layout.fields:
                raise ValueError(
                    f"{who} reads {name!r}, but the batches have only {', '.join(layout.fields)} by then; give the "
                    "loader the option that adds it, or list its stage first"
                )
        axes = {}
        for name, length in _checked_mapping(f"what {who}.axes returns", stage.axes(layout)).items():
            if name == "row" or name in layout.axes:
                raise ValueError(f"{who} names the axis {name!r}, which the batches have already; choose another name")
            what = f"the axis {name!r} of {who}"
            is_varying = isinstance(length, AtMost)
            axes[name] = AtMost(checks.integer(what, length.largest)) if is_varying else _checked_length(what, length)
        fields = _checked_mapping(f"what {who}.fields returns", stage.fields(layout))
        if not fields:
            raise ValueError(f"{who}.fields returns no field, so the stage would never run")
        names = ["row", *layout.axes, *axes]
        fields = {name: _checked_field(who, name, each, names) for name, each in fields.items()}
        return replace(self, reads=reads, declared=fields, named_axes=axes)

    def axes(self, layout: PlainLayout) -> dict[str, Length]:
        return self.named_axes

    def fields(self, layout: PlainLayout) -> dict[str, Field]:
        return self.declared

    def fingerprint(self, source: Any) -> dict[str, Any]:
        settings = self.copy.value.fingerprint(source)
        try:
            return {f"the stage of {', '.join(self.declared)}": json.loads(json.dumps(settings, allow_nan=False))}
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self.name}.fingerprint must return JSON values: {error}") from None

    def open(self, layout: PlainLayout, partition: Any) -> UserStage:
        opened = self.copy.load().open(layout, partition)
        return replace(self, opened=checks.instance(f"what {self.name}.open returns", opened, Stage))

    def fill(self, work: PlainWork) -> None:
        checked = _CheckedWork.around(work, self)
        try:
            self.opened.fill(checked)
        except ModuleNotFoundError as error:
            raise _not_found(f"the stage {self.name}", error) from error
        for name in self.declared:
            if name in work and len(checked.written[name]) < len(work.numbers):
                raise ValueError(
                    f"{self.name}.fill did not write {name!r} for every batch; use work.put({name!r}, ...)"
                )


def _checked_reads(who: str, reads: Any) -> tuple[str, ...]:
    if isinstance(reads, str) or not isinstance(reads, Iterable):
        raise TypeError(f"the reads of {who} must be a tuple of names, such as ('head',), not {reads!r}")
    return tuple(reads)


def _checked_mapping(what: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise TypeError(f"{what} must be a dict whose keys are names, not {given!r}")
    return dict(given)


def _checked_length(what: str, length: Any) -> Any:
    """A function is copied, since a loader must pickle even if it is a lambda."""
    if isinstance(length, AtMost):
        raise TypeError(f"{what} must be a name; give the AtMost that name in the stage's axes")
    return UserCopy(what, length) if callable(length) else checks.integer(what, length)


def _checked_field(who: str, name: str, given: Any, axis_names: Sequence[str]) -> Field:
    what = f"the field {name!r} of {who}"
    if not isinstance(given, Field) or not isinstance(given.shape, (tuple, list)):
        raise TypeError(f"{what} must be like raykg.Field(('row',), 'int32'), not {given!r}")
    if name.startswith("_"):
        raise ValueError(f"{what} must not start with '_'; to keep it from the trainer, give it is_hidden=True")
    shape = [
        checks.choice(f"an axis of {what}", axis, axis_names)
        if isinstance(axis, str)
        else _checked_length(f"an axis of {what}", axis)
        for axis in given.shape
    ]
    try:
        dtype = np.dtype(given.dtype)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "biufc":
        raise TypeError(f"the dtype of {what} must be one of NumPy's for numbers, as 'int32' is, not {given.dtype!r}")
    return Field(tuple(shape), dtype.name, given.is_hidden)


class _CheckedWork(PlainWork):
    """The work as a user's stage gets it."""

    stage: UserStage
    written: dict[str, set[int]]
    """For each of the stage's fields, the batches that have it."""

    @classmethod
    def around(cls, work: PlainWork, stage: UserStage) -> _CheckedWork:
        checked = cls.__new__(cls)
        vars(checked).update(vars(work), stage=stage, written={name: set() for name in stage.declared})
        return checked

    def read(self, field: str) -> Any:
        if field not in self.stage.reads:
            raise ValueError(f"{self.stage.name}.fill reads {field!r}, so add that to its reads, {self.stage.reads}")
        views = super().read(field)
        return list(map(checks.frozen, views)) if isinstance(views, list) else checks.frozen(views)

    def claim(self, field: str) -> Array:
        if self.layout.varying_axes(self._declared(field)):
            raise ValueError(f"{field!r} has a varying axis, so {self.stage.name} must write it with work.put")
        self.written[field].update(range(len(self.numbers)))
        shape = self._shape(field)
        return super().claim(field) if field in self else np.empty((len(self.numbers), *shape), self._dtype(field))

    def claim_one(self, field: str, batch: int, shape: tuple[int, ...]) -> Array:
        declared, room = self._declared(field), self._shape(field)
        varying = self.layout.varying_axes(declared)
        if len(shape) != len(room) or not all(
            n <= most if axis in varying else n == most for axis, n, most in zip(declared.shape, shape, room)
        ):
            axes = ", ".join(f"{'at most ' * (axis in varying)}{most}" for axis, most in zip(declared.shape, room))
            raise ValueError(
                f"{self.stage.name} must give {field!r} the shape [{axes}] in batch {self.numbers[batch]}, which has "
                f"{self.size} rows, not {list(shape)}"
            )
        for axis, length in zip(declared.shape, shape):
            if axis in varying and self.lengths.setdefault((axis, batch), length) != length:
                raise ValueError(
                    f"{self.stage.name} gives {field!r} {length} values along {axis!r} in batch {self.numbers[batch]}, "
                    f"where other fields have {self.lengths[axis, batch]}; give it an axis of its own"
                )
        self.written[field].add(batch)
        return super().claim_one(field, batch, shape) if field in self else np.empty(shape, self._dtype(field))

    def put(self, field: str, values: Any) -> None:
        what, n_batches = f"what {self.stage.name} writes to {field!r}", len(self.numbers)
        if self.layout.varying_axes(self._declared(field)) or isinstance(values, (list, tuple)):
            if len(values) != n_batches:
                raise ValueError(f"{what} must have an array for each of the {n_batches} batches, not {len(values)}")
            for batch, each in enumerate(as_array(what, each) for each in values):
                _copy_exactly(what, each, self.claim_one(field, batch, each.shape))
            return
        target, values = self.claim(field), as_array(what, values)
        if values.ndim and values.shape != target.shape:
            raise ValueError(
                f"{what} must have the shape {list(target.shape)}, not {list(values.shape)}: fill makes "
                f"{n_batches} batches of {self.size} rows at once, so its arrays start with an axis of batches"
            )
        _copy_exactly(what, values, target)

    def _declared(self, field: str) -> Field:
        if field not in self.stage.declared:
            raise ValueError(f"{self.stage.name}.fill writes {field!r}, but its fields are {list(self.stage.declared)}")
        return self.stage.declared[field]

    def _dtype(self, field: str) -> str:
        return self.stage.declared[field].dtype

    def _shape(self, field: str) -> tuple[int, ...]:
        shape, largest = (self.layout.shape(self.stage.declared[field], size) for size in (self.size, None))
        if math.prod(shape) > math.prod(largest):
            raise ValueError(
                f"an axis of {field!r} is longer for {self.size} rows than for a full batch, as none may be"
            )
        return shape


def _copy_exactly(what: str, values: Array, target: Array) -> None:
    """Floats may round. Any other value that the target's dtype cannot hold is an error."""
    if values.dtype.kind not in ("biufc" if target.dtype.kind == "c" else "biuf"):
        raise TypeError(f"{what} must be numbers that fit {target.dtype}, not {values.dtype}")
    with np.errstate(all="ignore"):
        target[...] = values
    if not np.can_cast(values.dtype, target.dtype):
        changed = np.isinf(target) & ~np.isinf(values) if target.dtype.kind in "fc" else target != values
        if changed.any():
            value = np.broadcast_to(values, target.shape)[changed][0]
            raise ValueError(f"{what} has {value}, which {target.dtype} cannot hold; declare another dtype, or cast it")
