"""Loads a model under a session's options, and fails as ONNX Runtime would."""

import os
from contextlib import nullcontext
from pathlib import Path

from tilewright.errors import Error, InvalidArgumentError, UnsupportedError, blame
from tilewright.frontends.onnx.files import Message
from tilewright.loading.options import Options
from tilewright.loading.reading import read_source
from tilewright.loading.source import Source
from tilewright.model import Model
from tilewright.onnxruntime import environment, errors
from tilewright.onnxruntime.descriptions import Description, describe_model
from tilewright.onnxruntime.editing import apply_options, embed_external_data
from tilewright.onnxruntime.options import SessionOptions
from tilewright.onnxruntime.sharing import SharingModel
from tilewright.runtime.precision import checked_precision
from tilewright.runtime.threads import usable_cores
from tilewright.support.atomic import open_atomically
from tilewright.support.forking import imported

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SAVED_DATA_FILE = "session.optimized_model_external_initializers_file_name"
_SAVED_FORMAT = "session.save_model_format"
# The most that protobuf writes, less some room for the graph.
_MOST_EMBEDDED_BYTES = (2 << 30) - (64 << 20)


def load(source: str | bytes, options: SessionOptions) -> tuple[Model, Description]:
    given = _read(source, options)
    message = given.message()
    try:
        with blame(source) if isinstance(source, str) else nullcontext():
            unedited = message.SerializeToString()
            apply_options(message, options)
            # A .tw file's compiled plans fit only the unedited model.
            is_edited = message.SerializeToString() != unedited
            edited = given.edited(message) if is_edited else given
            shared = options._shared_initializers()
            model = SharingModel(edited, shared) if shared else Model(edited)
    except Error as error:
        raise errors.translated(error, errors.InvalidGraph) from None
    if options.optimized_model_filepath:
        try:
            _save_copy(source, options)
        except Error as error:
            raise errors.translated(error, errors.Fail) from None
    return model, describe_model(message)


def _precision(exact: bool) -> str | None:
    """The precision that the environment asks for. A program written for ONNX Runtime has no keyword for it."""
    setting = os.environ.get("TILEWRIGHT_PRECISION", "").strip()
    return checked_precision(setting, exact, name="TILEWRIGHT_PRECISION") if setting else None


def _threads(options: SessionOptions) -> int | None:
    """The session's thread count. As in ONNX Runtime it ignores OMP_NUM_THREADS, which Ultralytics sets to 1."""
    if options.intra_op_num_threads > 0:
        return options.intra_op_num_threads
    return None if os.environ.get("TILEWRIGHT_THREADS", "").strip() else usable_cores()


def _read(source: str | bytes, options: SessionOptions) -> Source:
    exact = environment.is_switched_on("TILEWRIGHT_EXACT", default=False)
    chosen = Options.checked(threads=_threads(options), exact=exact, precision=_precision(exact))
    try:
        with blame(source if isinstance(source, str) else "The model's bytes"):
            given = read_source(Path(source) if isinstance(source, str) else source, chosen)
    except Error as error:
        if isinstance(source, str) and not os.path.exists(source):
            raise errors.NoSuchFile.saying(error) from None
        raise errors.translated(error, errors.InvalidProtobuf if source else errors.InvalidArgument) from None
    if not isinstance(source, str) and (folder := options._entries.get(_DATA_FOLDER)):
        # External data is looked for beside a model, so the bytes are given a place in the folder.
        given.storage.path = Path(folder, "the model's bytes")
    return given


def _save_copy(source: str | bytes, options: SessionOptions) -> None:
    """Write the model in ONNX's own ops, as it was given. Tilewright's rewrites have no form in ONNX."""
    path = Path(options.optimized_model_filepath)
    data_file = options._entries.get(_SAVED_DATA_FILE)
    if options._entries.get(_SAVED_FORMAT, "ORT" if path.suffix == ".ort" else "ONNX") == "ORT":
        raise UnsupportedError(f"{path}: Tilewright does not write the ORT format. Save the model as ONNX.")
    given = _read(source, options)
    message = given.message()
    apply_options(message, options)
    embed_external_data(message, given.storage)
    weights = [tensor for tensor in message.graph.initializer if tensor.HasField("raw_data")]
    if data_file or sum(len(tensor.raw_data) for tensor in weights) > _MOST_EMBEDDED_BYTES:
        _move_to_file(weights, path.parent, data_file or f"{path.name}.data")
    with open_atomically(path) as file:
        file.write(message.SerializeToString())


def _move_to_file(tensors: list[Message], folder: Path, name: str) -> None:
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise InvalidArgumentError(f"{_SAVED_DATA_FILE} is {name!r}, which is outside the saved model's folder.")
    with open_atomically(folder / name) as file:
        for tensor in tensors:
            # Shape inference cannot read external data, so small tensors, such as shapes, stay in the model.
            if len(data := tensor.raw_data) >= 1024:
                imported("onnx.external_data_helper").set_external_data(tensor, name, file.tell(), len(data))
                file.write(data)
                tensor.ClearField("raw_data")
