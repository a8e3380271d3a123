"""Uses five libraries as their manuals do, on whichever engine `import onnxruntime` gives.

`python libraries.py NAME FOLDER` reads models from the folder, and writes the results to results.pickle there.
"""

import gc
import pickle
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SENTENCES = ["the river carried timber", "each village counted its grain before the winter", "ships"]


def picture(text, size):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((8, size[1] // 2), text, "navy", ImageFont.load_default(36), "lm")
    return image


def optimum(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), pad_token="[PAD]")
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    results = {}
    for name, binds in (("plain", False), ("bound", True)):
        model = ORTModelForFeatureExtraction.from_pretrained(folder, use_io_binding=binds, local_files_only=True)
        results[name] = model(**tokens).last_hidden_state.numpy()
    return results, model


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model("small", PoolingType.MEAN, True, ModelSource(hf="none"), 32, "model.onnx")
    model = TextEmbedding("small", cache_dir=str(folder), specific_model_path=str(folder), local_files_only=True)
    return {"embeddings": np.array(list(model.embed(SENTENCES, batch_size=2)))}, model


def insightface(folder):
    from insightface.model_zoo import get_model

    detector, recogniser = (get_model(str(folder / name)) for name in ("detector.onnx", "recogniser.onnx"))
    detector.prepare(-1, input_size=(96, 96), det_thresh=0.6)
    recogniser = pickle.loads(pickle.dumps(recogniser))
    image = np.array(picture("face", (112, 112)))
    boxes, landmarks = detector.detect(image)
    routes = [type(model).__name__ for model in (detector, recogniser)]
    return {"routes": routes, "boxes": boxes, "landmarks": landmarks, "face": recogniser.get_feat(image)}, detector


def rembg(folder):
    from rembg import new_session, remove

    session = new_session("u2net_custom", model_path=str(folder / "segmenter.onnx"))
    return {"cutout": np.array(remove(picture("cut", (90, 70)), session=session))}, session


def ddddocr(_):
    from ddddocr import DdddOcr

    image, finder = picture("k7m3x", (130, 56)), DdddOcr(det=True, ocr=False, show_ad=False)
    texts = [DdddOcr(beta=beta, show_ad=False).classification(image) for beta in (False, True)]
    return {"texts": texts, "boxes": finder.detection(image)}, finder


def forbid_the_network(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("A library tried to reach the network.")


def main(name, folder):
    sys.addaudithook(forbid_the_network)
    results, _model = globals()[name](Path(folder))
    import onnxruntime

    assert any(issubclass(type(each), onnxruntime.InferenceSession) for each in gc.get_objects())
    Path(folder, "results.pickle").write_bytes(pickle.dumps((onnxruntime.__name__, results)))


if __name__ == "__main__":
    main(*sys.argv[1:])
