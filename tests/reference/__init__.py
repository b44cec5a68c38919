"""The rules written the slow, obvious way, as a check on the engines.

`rows`, `links`, `units` and `examples`, to be read in that order, take only the config from the
pipeline. `awkward` and `devices` make the logs on which the engines are compared with them, and
`built` compares.
"""

import pytest

pytest.register_assert_rewrite("tests.reference.built")
