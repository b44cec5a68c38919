"""A trained network as one compiled file, which Python and C++ both load."""

from ctxunits.model.export.bundle import Bundle, load_bundle
from ctxunits.model.export.compiler import export_bundle

__all__ = ["Bundle", "export_bundle", "load_bundle"]
