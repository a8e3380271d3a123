"""Loads a model under a session's options, and fails as ONNX Runtime would."""

import os
from contextlib import nullcontext
from pathlib import Path

from tilewright.errors import Error, blame
from tilewright.frontends.onnx.files import Message, parse_model, read_file
from tilewright.frontends.onnx.storage import Storage
from tilewright.model import Model, Options
from tilewright.onnxruntime import errors
from tilewright.onnxruntime.descriptions import Description, describe_model
from tilewright.onnxruntime.options import SessionOptions

Source = str | os.PathLike[str] | bytes


def load(source: Source, options: SessionOptions) -> tuple[Model, Description]:
    if not isinstance(source, str | os.PathLike | bytes):
        raise errors.WrongType(f"A model is loaded from a path or bytes, not from a {type(source).__name__}.")
    if not isinstance(options, SessionOptions):
        raise errors.WrongType(f"sess_options is {options!r}, but must be a SessionOptions of this module.")
    # These two ask for a file, and a program would go on to read it.
    for name in ("enable_profiling", "optimized_model_filepath"):
        if getattr(options, name):
            raise errors.NotImplemented.saying(f"SessionOptions.{name} is not offered by Tilewright.")
    chosen = Options.checked(threads=max(options.intra_op_num_threads, 0) or None)
    path = None if isinstance(source, bytes) else Path(source)
    message = _parse(source if isinstance(source, bytes) else Path(source))
    _fix_free_dimensions(message, options)
    try:
        with blame(path) if path else nullcontext():
            model = Model(message, Storage(path), chosen)
    except Error as error:
        raise errors.translated(error, errors.InvalidGraph) from None
    return model, describe_model(message)


def _parse(source: Path | bytes) -> Message:
    is_path = isinstance(source, Path)
    try:
        with blame(source if is_path else "The model's bytes"):
            data = read_file(source) if isinstance(source, Path) else source
            if data[4:8] == b"ORTM":
                raise errors.NotImplemented("it is in the ORT format, and Tilewright reads only ONNX.")
            return parse_model(data)
    except Error as error:
        if is_path and not os.path.exists(source):
            raise errors.NoSuchFile.saying(error) from None
        raise errors.translated(error, errors.InvalidProtobuf if source else errors.InvalidArgument) from None


def _fix_free_dimensions(model: Message, options: SessionOptions) -> None:
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            size = options._sizes_by_name.get(dim.dim_param, options._sizes_by_denotation.get(dim.denotation.lower()))
            if size is not None and not dim.HasField("dim_value"):
                dim.dim_value = size
