import pytest

from tilewright.jit import products


@pytest.fixture
def signed_bytes(monkeypatch):
    """The layouts of ARM's dot product, whose left operand is int8, in the plain form that any CPU runs."""
    monkeypatch.setattr(products, "has_dot_products", lambda target: True)
    monkeypatch.setattr(products, "byte_products", lambda target: products.SIGNED_BYTE_PRODUCTS)
