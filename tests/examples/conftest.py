"""Downloads from the Hugging Face hub, which skip a test when it cannot be reached."""

import functools

import pytest

from examples.timm_resnet import DownloadError, fetch_labels, fetch_resnet


@pytest.fixture(scope="session")
def pretrained():
    """Gives a repository's network as ONNX."""

    @functools.cache
    def fetch(repository):
        try:
            fetch_labels()
            return fetch_resnet(repository)
        except DownloadError as error:
            pytest.skip(str(error))

    return fetch
