from tests.model.targets import target

__all__ = ["target"]
